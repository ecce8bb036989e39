"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from tokenloom import checks
from tokenloom.backends import Choice
from tokenloom.engine.scoring import ScoreJob
from tokenloom.engine.tokens import to_token
from tokenloom.model import codec_of
from tokenloom.results import Completion, Piece, Token
from tokenloom.server.config import MAX_LOGPROBS
from tokenloom.server.fields import Fields
from tokenloom.server.logprobs import Offsets, completion_columns, own_entries, prompt_offsets
from tokenloom.server.options import read_format, read_max_tokens
from tokenloom.server.reply import ChoicesReply
from tokenloom.server.service import Service


def _prompts(name: str, value: object) -> list[str | list[int]]:
    def is_prompt(item: object) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(id) is int for id in item))

    prompts = [value] if is_prompt(value) else value
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
        checks.refuse(name, value, "a string, a list of token ids, or a list of either")
    return prompts


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        prompts = fields.need("prompt", _prompts)
        self._echo = fields.flag("echo")
        self._return_tokens = fields.flag("return_tokens")
        self._top = fields.get("logprobs", checks.integer, 0, MAX_LOGPROBS)
        if self._return_tokens and self._top is None:
            fields.refuse("return_tokens", "needs logprobs. Set that to 0 or more")
        self.options |= {"logprobs": self._top} | read_max_tokens(fields, "max_tokens")
        self.options |= read_format(fields.inner("response_format"), self.options, nested=True)
        fields.unsupported("best_of", self.n, 1)
        fields.unsupported("suffix", "")
        fields.finish()

        self.prepare(prompts, self.stream)
        self.limit_listing(with_prompts=self._echo)
        codec = codec_of(service.model)
        self._echoes = [""] * len(prompts)
        if self._echo:
            self._echoes = [each if isinstance(each, str) else service.model.decode(each) for each in prompts]
            if self._top is not None:
                self.scores = [ScoreJob(job.prompt, 1, self._top, codec) for job in self.jobs[:: self.n]]
        hidden = codec.special_ids if self.options.get("skip_special_tokens", True) else frozenset()
        self._offsets = [Offsets(len(text), hidden) for text in self._echoes for _ in range(self.n)]

    def opening(self) -> str:
        if not (self.stream and self._echo):
            return ""
        return "".join(self.chunk(index, self._content(index, "", [], True)) for index in range(len(self.jobs)))

    def add(self, index: int, piece: Piece) -> str:
        if not (piece.text or piece.tokens or piece.completion):
            return ""
        return self.chunk(index, self._content(index, piece.text, piece.tokens or (), False), piece.completion)

    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        return self._content(index, completion.text, completion.tokens or (), self._echo)

    def _content(self, index: int, text: str, tokens: Sequence[Token], with_prompt: bool) -> dict[str, Any]:
        prompt = self._echoes[index // self.n] if with_prompt else ""
        if self._top is None:
            return {"text": prompt + text}
        offsets = self._offsets[index].of(tokens)
        if with_prompt:
            job = self.scores[index // self.n]
            scored = [to_token(Choice(job.tokens[0], 0.0), codec_of(self.service.model)), *job.scores]
            tokens, offsets = [*scored, *tokens], prompt_offsets(scored, prompt) + offsets
        own = {"tokens": own_entries(tokens, with_prompt)} if self._return_tokens else {}
        return {"text": prompt + text, "logprobs": completion_columns(tokens, offsets, with_prompt), **own}
