"""Mistral, Ministral and Mixtral."""

from tokenloom.models import experts, parts
from tokenloom.models.architecture import Experts, Mixture
from tokenloom.models.families.llama import Llama


class Mistral(Llama):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    def window(self, index: int) -> int:
        return self.window_if(index, self.config.get("sliding_window") is not None)


class Mixtral(Mistral):
    defaults = {
        **Mistral.defaults,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }

    def window(self, index: int) -> int:
        return self.config.count("sliding_window") if self.config.get("sliding_window") is not None else 0

    def mlp(self, name: str, index: int) -> Mixture:
        name += ".mlp" if self.weights.has_layer(f"{name}.mlp.gate") else ".block_sparse_moe"
        count, chosen = experts.counts(self.config)
        router = parts.unrounded(self.weights, f"{name}.gate", count, self.width)
        inner = self.config.count("intermediate_size")
        stored = experts.Stored(self.weights, f"{name}.experts", count, self.width, inner)
        return Mixture(Experts(router, stored.mlps(self.activation), chosen))
