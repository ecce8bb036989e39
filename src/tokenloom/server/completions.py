"""/v1/completions."""

from collections.abc import Sequence
from typing import Any

from tokenloom.api.openai.bodies import read_completion
from tokenloom.api.openai.fields import Fields
from tokenloom.api.openai.logprobs import Offsets, completion_columns, own_entries, prompt_offsets
from tokenloom.backends import Choice
from tokenloom.pipeline.scoring import ScoreJob, to_token
from tokenloom.results import Completion, Piece, Token
from tokenloom.server.reply import ChoicesReply
from tokenloom.server.service import Service


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        prompts, self.options = read_completion(fields, self.n)
        self._echo = fields.flag("echo")
        self._return_tokens = fields.flag("return_tokens")
        self._top = self.options["logprobs"]
        if self._return_tokens and self._top is None:
            fields.refuse("return_tokens", "needs logprobs. Set that to 0 or more")
        fields.finish()

        self.prepare(prompts, self.stream)
        self.limit_listing(with_prompts=self._echo)
        codec = service.pipeline.codec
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
            scored = [to_token(Choice(job.tokens[0], 0.0), self.service.pipeline.codec), *job.scores]
            tokens, offsets = [*scored, *tokens], prompt_offsets(scored, prompt) + offsets
        own = {"tokens": own_entries(tokens, with_prompt)} if self._return_tokens else {}
        return {"text": prompt + text, "logprobs": completion_columns(tokens, offsets, with_prompt), **own}
