"""What a loaded model can do besides text in and text out, and the refusals of what it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.errors import ArgumentError
from tokenloom.pipeline.pictures import Vision
from tokenloom.pipeline.pooling import Pooling, Port

WRONG_TASK = "wrong_task"


@dataclass(frozen=True)
class Abilities:
    generates: bool = True
    pooling: Pooling | None = None
    vision: Vision | None = None  # it says why, if the model has no tower
    pictures_are_blocks: bool = False  # a picture's tokens see one another
    ports: Sequence[Port] = ()

    @property
    def embeds(self) -> bool:
        return self.pooling is not None and not self.pooling.settings.scores

    @property
    def reranks(self) -> bool:
        return self.pooling is not None and self.pooling.settings.scores

    def _refusal(self, wanted: str, example: str) -> ArgumentError:
        own = "embeds texts" if self.embeds else "reranks documents" if self.reranks else "generates text"
        return ArgumentError(f"This model {own}, and cannot {wanted}. Use a model such as {example}", code=WRONG_TASK)

    def check_generates(self) -> None:
        if not self.generates:
            raise self._refusal("generate or score text", "HuggingFaceTB/SmolLM2-135M-Instruct")

    def embedder(self) -> Pooling:
        if not (self.pooling and self.embeds):
            raise self._refusal("embed", "sentence-transformers/all-MiniLM-L6-v2")
        return self.pooling

    def reranker(self) -> Pooling:
        if not (self.pooling and self.reranks):
            raise self._refusal("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2")
        return self.pooling
