"""The Checkpoint, which every format is read into."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import GENERATION_CONFIG
from tokenloom.checkpoint.generation_config import one_token_bias
from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError


class DraftHeadError(CheckpointError):
    """What was read as a model is a drafting head."""

    @classmethod
    def at(cls, path: Path) -> "DraftHeadError":
        return cls(f"{path} is a drafting head, not a model. Name its model, and give this as <opt:draft_model>")


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, weights and tokenizer, under Transformers' names whatever the format."""

    config: Config
    generation: Config  # sampling defaults and end tokens
    weights: Weights
    tokenizer: Path | Config  # a folder, or GGUF metadata
    read_draft_weights: Callable[[], Weights] | None = None  # if `weights` leaves out those of a drafting head
    pooling: PoolingSettings | None = None

    @property
    def end_ids(self) -> set[int]:
        sources = self.config, self.config.section("text_config"), self.generation
        return {id for source in sources for id in source.token_ids("eos_token_id")}

    def check_generation(self) -> None:
        """Refuses the rules about a reply's tokens that Tokenloom has no option for, and so could not keep."""
        for name in ("begin_suppress_tokens", "force_words_ids", "forced_decoder_ids"):
            if self.generation.get(name):
                self.generation.refuse(name, "absent: Tokenloom does not apply it. Remove it to generate without it")
        biases = self.generation.get("sequence_bias") or []
        if not isinstance(biases, list) or not all(map(one_token_bias, biases)):
            self.generation.refuse(
                "sequence_bias", "for single tokens only. Remove the others to generate without them"
            )

    def with_generation_of(self, adapter: Path) -> "Checkpoint":
        """Lays an adapter's generation config over the model's, whose end tokens still count."""
        own = Config.read(adapter / GENERATION_CONFIG, optional=True)
        if not own.values:
            return self
        ends = self.generation.token_ids("eos_token_id") + own.token_ids("eos_token_id")
        return replace(
            self, generation=Config(own.path, {**self.generation.values, **own.values, "eos_token_id": ends})
        )
