"""Qwen2 and 2.5, Qwen3, and Qwen3 with experts."""

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import experts, parts
from tokenloom.models.architecture import Experts, Mixture, Mlp
from tokenloom.models.families.llama import Llama


class Qwen2(Llama):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096}

    def has_bias(self, letter: str) -> bool:
        return letter != "o"

    def window(self, index: int) -> int:
        return self.window_if(index, self.slides and index >= self.config.count("max_window_layers", default=28, low=0))


class Qwen3(Qwen2):
    defaults = {**Qwen2.defaults, "head_dim": 128}
    head_norms = True
    has_bias = Llama.has_bias


def routed(model: Llama, name: str, normalised: bool) -> Experts:
    count, chosen = experts.counts(model.config)
    router = parts.unrounded(model.weights, f"{name}.gate", count, model.width)
    inner = model.config.count("moe_intermediate_size")
    mlps = experts.Stored(model.weights, f"{name}.experts", count, model.width, inner).mlps(model.activation)
    return Experts(router, mlps, chosen, normalised)


class Qwen3Moe(Qwen3):
    defaults = {**Qwen2.defaults, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.dense = config.numbers("mlp_only_layers") if config.get("mlp_only_layers") else ()

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.slides else 0

    def mlp(self, name: str, index: int) -> Mlp | Mixture:
        if index in self.dense or (index + 1) % self.config.count("decoder_sparse_step", default=1):
            return super().mlp(name, index)
        return Mixture(routed(self, f"{name}.mlp", self.config.flag("norm_topk_prob", default=False)))
