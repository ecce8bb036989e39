"""Phi-3, 3.5 and 4."""

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models.architecture import Linear, Mlp
from tokenloom.models.families.llama import Llama
from tokenloom.models.rotary_settings import settings


class Phi3(Llama):
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    partial_rotary = True

    def __init__(self, config: Config, weights: Weights) -> None:
        rope = settings(config)
        if (rope.get("rope_type") or rope.get("type")) in ("su", "yarn"):  # its early names
            config = Config(config.path, {**config.values, "rope_scaling": {**rope.values, "rope_type": "longrope"}})
        super().__init__(config, weights)

    def window(self, index: int) -> int:
        return self.config.count("sliding_window", default=0, low=0)

    def qkv(self, name: str) -> tuple[Linear, ...]:
        return (self.linear(f"{name}.qkv_proj", (self.heads + 2 * self.key_heads) * self.head_dim, self.width),)

    def mlp(self, name: str, index: int) -> Mlp:
        inner, both = self.config.count("intermediate_size"), f"{name}.mlp.gate_up_proj"
        gate, up = self.weights.halves(both, inner, self.width)
        self.weights.bias(both, 2 * inner, expected=False)
        return Mlp(Linear(up), self.linear(f"{name}.mlp.down_proj", self.width, inner), self.activation, Linear(gate))
