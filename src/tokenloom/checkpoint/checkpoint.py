"""What every format is read into."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import GENERATION_CONFIG
from tokenloom.checkpoint.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    """`config` and the weights' names are as Transformers would have them, whatever the format."""

    config: Config
    generation: Config  # sampling defaults and end tokens
    weights: Weights
    tokenizer: Path | Config  # a folder, or GGUF metadata

    @property
    def end_ids(self) -> set[int]:
        sources = self.config, self.config.section("text_config"), self.generation
        return {id for source in sources for id in source.token_ids("eos_token_id")}

    def with_generation_of(self, adapter: Path) -> "Checkpoint":
        """The settings in an adapter's folder win over the model's, whose end tokens still count."""
        own = Config.read(adapter / GENERATION_CONFIG, optional=True)
        if not own.values:
            return self
        ends = self.generation.token_ids("eos_token_id") + own.token_ids("eos_token_id")
        return replace(
            self, generation=Config(own.path, {**self.generation.values, **own.values, "eos_token_id": ends})
        )
