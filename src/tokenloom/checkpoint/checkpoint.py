"""What every format is read into."""

from dataclasses import dataclass
from pathlib import Path

from tokenloom.checkpoint.config import Config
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
