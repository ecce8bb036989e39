"""SmolLM3, in which some layers have no RoPE."""

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import gguf_keys
from tokenloom.models.architecture import Architecture
from tokenloom.models.families.llama import Llama
from tokenloom.models.llama_like import LlamaLike
from tokenloom.models.positions import Rope


class SmolLm3(LlamaLike, model_type="smollm3", gguf="smollm3"):
    covers = "layers without rotary positions"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    tensor_names, gguf_row_orders = Llama.tensor_names, Llama.gguf_row_orders

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        key, biased = "attention.rope_pattern", "blk.0.ffn_up.bias" in metadata.tensors
        rotated = {"no_rope_layers": metadata.per_layer(key)} if metadata.get(key) is not None else {}
        return super().gguf_config(metadata) | {"mlp_bias": biased, "no_rope_layer_interval": 4} | rotated

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        rotates = [self.rotates(index) for index in range(self.depth)]
        is_usual = rotates == [bool((index + 1) % 4) for index in range(self.depth)]
        return super().gguf_keys(model) | ({} if is_usual else {"attention.rope_pattern": rotates})

    def rotates(self, index: int) -> bool:
        if self.config.get("no_rope_layers") is None:
            return bool((index + 1) % self.config.count("no_rope_layer_interval", default=4))
        flags = self.config.numbers("no_rope_layers")  # despite the name, 1 means that it rotates
        if len(flags) < self.depth:
            self.config.refuse("no_rope_layers", f"a list of {self.depth} numbers")
        return bool(flags[index])

    def rotary(self, index: int) -> Rope | None:
        return super().rotary(index) if self.rotates(index) else None

    def window(self, index: int) -> int:
        return self.window_if(index, self.slides and not self.rotates(index))
