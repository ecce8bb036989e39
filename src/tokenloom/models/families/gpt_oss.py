"""gpt-oss."""

from dataclasses import replace

from tokenloom.models import experts, parts
from tokenloom.models.architecture import Attention, Experts, Mixture
from tokenloom.models.families.llama import Llama

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults = {
        "max_position_embeddings": 131072,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "sliding_window": 128,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    }
    implemented = {**Llama.implemented, "swiglu_alpha": (1.702,)}

    def window(self, index: int) -> int:
        return self.window_if(index, index % 2 == 0)

    def attention(self, name: str, index: int) -> Attention:
        return replace(super().attention(name, index), sinks=self.weights.take(f"{name}.sinks", self.heads))

    def mlp(self, name: str, index: int) -> Mixture:
        writer = str(self.config.section("quantization_config").get("meta")).lower()
        if "gptqmodel" in writer and self.weights.has_layer(f"{name}.mlp.experts.0.gate_proj"):
            self.weights.refuse(
                f"{name}.mlp.experts.0",
                "was written by GPTQModel, whose gate_proj and up_proj for gpt-oss each hold rows of both. "
                "Use the original MXFP4 checkpoint, or a GGUF file",
            )
        count, chosen = experts.counts(self.config)
        router = parts.unrounded(self.weights, f"{name}.mlp.router", count, self.width, bias=True)
        inner, limit = self.config.count("intermediate_size"), self.config.number("swiglu_limit", default=7, low=1e-6)
        stored = experts.Stored(self.weights, f"{name}.mlp.experts", count, self.width, inner, interleaved=True)
        return Mixture(Experts(router, stored.mlps("gelu_quick", limit), chosen))
