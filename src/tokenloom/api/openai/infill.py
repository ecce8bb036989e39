"""/infill, which is llama-server's: editors' plug-ins send the text around the cursor."""

import re
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields, a_list
from tokenloom.api.interface import SSE_COMMENT, Reply, ServedModel, sse_event
from tokenloom.api.openai.errors import error_body
from tokenloom.api.openai.options import read_options
from tokenloom.inputs import checks
from tokenloom.results import Piece
from tokenloom.text.infill import Gap

_MOST_FILES = 1024


def _read_gap(fields: Fields) -> Gap:
    if len(fields.get("input_extra", a_list) or ()) > _MOST_FILES:
        fields.refuse("input_extra", f"has more than {_MOST_FILES} files, which is the limit")
    files = []
    for file in fields.each("input_extra"):
        file.labels("time")
        files.append((file.get("filename", checks.text) or "other", file.need("text", checks.text)))
    prefix = fields.need("input_prefix", checks.text) + (fields.get("prompt", checks.text) or "")
    return Gap(prefix, fields.need("input_suffix", checks.text), files)


class InfillReply(Reply):
    """With `n_indent`, the reply ends before the first new line that is indented less."""

    id_prefix = "cmpl-"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        gap, options = _read_gap(fields), read_options(fields)
        indent = fields.get("n_indent", checks.integer, 0, 1024)
        for name in options.keys() & {"suffix", "thinking_budget"}:
            fields.refuse(name, "is not for /infill", "unsupported_parameter")
        fields.unsupported("n_probs", 0, why="use logprobs and suffix in /v1/completions")
        for name in ("n", "n_cmpl"):
            fields.unsupported(name, 1, why="use n and suffix in /v1/completions")
        fields.labels("response_fields")
        fields.finish()
        self.jobs = served.prepare(gap, options, streamed=True)
        self._dedent = re.compile(rf"(?<=\n)[ \t]{{0,{indent - 1}}}\S") if indent else None
        self._text, self._sent, self._is_cut = "", 0, False

    def opening(self) -> str:
        return ""

    def heartbeat(self) -> str:
        return SSE_COMMENT

    def add(self, index: int, piece: Piece) -> str:
        if self._is_cut:
            return ""
        self._text += piece.text
        if self._dedent and (found := self._dedent.search(self._text, self._sent)):
            self._text, self._is_cut, self.jobs[0].has_enough = self._text[: found.start()], True, True
        end = len(self._text.rstrip(" \t") if self._dedent and not piece.completion else self._text)
        new, self._sent = self._text[self._sent : end], end
        return sse_event({"index": 0, "content": new, "stop": False}) if new else ""

    def closing(self) -> str:
        return sse_event(self.whole() | {"content": self._text[self._sent :]})

    def failure(self, error: ApiError) -> str:
        return sse_event(error_body(error))

    def whole(self) -> dict[str, Any]:
        [job], [completion], usage = self.jobs, self.completions(), self.usage()
        word = completion.stopped_by if isinstance(completion.stopped_by, str) and not self._is_cut else ""
        timings = {
            **{"cache_n": usage.cached_tokens, "prompt_n": usage.prompt_tokens - usage.cached_tokens},
            **{"prompt_ms": 1000 * job.prefill_seconds, "prompt_per_second": completion.timings.prefill_rate},
            **{"predicted_n": usage.completion_tokens, "predicted_ms": 1000 * job.decode_seconds},
            "predicted_per_second": completion.timings.decode_rate,
        }
        return {
            **{"index": 0, "content": self._text, "model": self.served.name, "stop": True, "truncated": False},
            "stop_type": "limit" if self._is_cut or completion.cut_by else "word" if word else "eos",
            **{"stopping_word": word, "tokens_predicted": usage.completion_tokens, "timings": timings},
            **{"tokens_evaluated": usage.prompt_tokens, "tokens_cached": usage.prompt_tokens + usage.completion_tokens},
        }
