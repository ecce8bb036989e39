"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.openai import options as shared
from tokenloom.api.openai.choices import ChoicesReply
from tokenloom.api.openai.logprobs import MAX_LOGPROBS, Offsets, completion_columns, own_entries, prompt_offsets
from tokenloom.backends import Choice
from tokenloom.inputs import checks
from tokenloom.pipeline.scoring import to_token
from tokenloom.results import Completion, Piece, Token


def read_completion(fields: Fields, choices: int = 1) -> shared.ParsedBody:
    options, prompts = shared.read_options(fields), fields.need("prompt", _prompts)
    options["logprobs"] = fields.get("logprobs", checks.integer, 0, MAX_LOGPROBS)
    shared.read_format(fields.inner("response_format"), options)
    fields.unsupported("best_of", choices, 1)
    if "thinking_budget" in options:
        fields.refuse("thinking_budget", "needs a chat. Use /v1/chat/completions", "unsupported_parameter")
    for name in ("messages", "tools"):
        fields.unsupported(name, [], why="use /v1/chat/completions")
    return prompts, options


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

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        prompts, options = read_completion(fields, self.n)
        self._echo = fields.flag("echo")
        self._return_tokens = fields.flag("return_tokens")
        self._top = options["logprobs"]
        if self._return_tokens and self._top is None:
            fields.refuse("return_tokens", "needs logprobs. Set that to 0 or more")
        if self._echo and "suffix" in options:
            fields.refuse("echo", "cannot be used with suffix, since the prompt is then rearranged")
        fields.finish()

        self.prepare(prompts, options, self._echo)
        pipeline = served.pipeline
        self._echoes = [""] * len(prompts)
        if self._echo:
            self._echoes = [each if isinstance(each, str) else served.model.decode(each) for each in prompts]
            if self._top is not None:
                self.scores = [pipeline.prepare_score(job.prompt, None, self._top) for job in self.jobs[:: self.n]]
        hidden = pipeline.codec.special_ids if options.get("skip_special_tokens", True) else frozenset()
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
            scored = [to_token(Choice(job.tokens[0], 0.0), self.served.pipeline.codec), *job.scores]
            tokens, offsets = [*scored, *tokens], prompt_offsets(scored, prompt) + offsets
        own = {"tokens": own_entries(tokens, with_prompt)} if self._return_tokens else {}
        return {"text": prompt + text, "logprobs": completion_columns(tokens, offsets, with_prompt), **own}
