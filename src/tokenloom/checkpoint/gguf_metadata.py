"""Reads a GGUF file's metadata into the fields of a Transformers config."""

import math
import re
from typing import Any, NoReturn, TypeAlias

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError

ConfigFields: TypeAlias = dict[str, Any]
FULL, SLIDING = "full_attention", "sliding_attention"  # as in a config's `layer_types`

# Keys that cannot change a text model's answer, if its family does not read them.
_HARMLESS = (
    # They repeat what the tensors show.
    r"vocab_size|embedding_length_out|(expert_(shared_)?)?feed_forward_length|leading_dense_block_count"
    r"|moe_latent_size|nextn_predict_layers|shortconv\.l_cache|attention\.head_count_kv|tensor_data_layout"
    # They matter only beside a key that would be read, or only in another use of the model.
    r"|context_length|full_attention_interval|attention\.layer_norm_(rms_)?epsilon|pooling_type|classifier\..*"
    r"|normalize_embeddings|dense_\d_feat_(in|out)"
    r"|rope\.scaling\.(finetuned|original_context_length|yarn_beta_fast|yarn_beta_slow|yarn_truncate)"
    # They tell how the file was made. Ollama moves such keys under the architecture's name.
    r"|(split|quantize|imatrix)\..*|source_(quantization|fp8_tensors)"
    # They are for images and sound.
    r"|(vision|audio|mm)\..*|.*_token_(id|index)|.*(mrope|deepstack|spatial).*|rope\.(dimension_sections|section_order)"
)
_ONE_IS_NEUTRAL = r".*(_scale|_factor|group_count|group_used_count|gating_func)|num_loops|loop\.count"
_MUST_BE_ONE = ("attention.causal", "attention.rope_pattern", "expert_weights_norm", "rope.scaling.yarn_ext_factor")
_ROTATED_WEIGHTS = "prism.hadamard."  # ternary weights that need a Hadamard transform of their inputs
# Converters leave out a RoPE base of 10,000 for these. A file of another architecture that has none has lost it.
_BASE_MAY_BE_ABSENT = ("llama.", "gemma2.", "gptneox.", "phi3.")


class Metadata(Config):
    """One architecture's keys, without its prefix. Reads are recorded, so that `finish` can refuse the unread ones."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._file, self._prefix = file, f"{architecture}."
        own = {key: value for key, value in file.metadata.values.items() if key.startswith(self._prefix)}
        super().__init__(file.metadata.path, {key.removeprefix(self._prefix): value for key, value in own.items()})
        self.tensors = file.tensors
        self.taken: set[str] = set()  # tensors that became part of the config
        self.only_drafts = False  # whether the file is a drafting head, all of whose layers predict further tokens
        self._read: set[str] = set()

    def get(self, name: str) -> Any:
        self._read.add(name)
        return super().get(name)

    def refuse(self, name: str, wanted: str) -> NoReturn:
        self._file.metadata.refuse(self._prefix + name, wanted)

    def size(self, name: str) -> int:
        """Reads a count that may be 0 or absent."""
        return self.count(name) if self.get(name) else 0

    def require(self, name: str, value: int, what: str) -> None:
        if self.count(name, default=value) != value:
            self.refuse(name, f"{what}, {value}")

    def layers(self) -> int:
        """Counts the layers, without the multi-token prediction layers at the end."""
        blocks, extra = self.count("block_count"), 0 if self.only_drafts else self.size("nextn_predict_layers")
        if extra >= blocks:
            self.refuse("nextn_predict_layers", "less than block_count")
        return blocks - extra

    def per_layer(self, name: str, default: int | None = None) -> list[int]:
        """Reads a value for each layer, from a list or from one integer or flag for them all."""
        if self.layers() > len(self.tensors):
            self.refuse("block_count", "no more than the tensors in the file")
        stored: Any = default if self.get(name) is None else self.get(name)
        values = stored if isinstance(stored, list) else [stored] * self.layers()
        if len(values) < self.layers() or not all(isinstance(value, int) and value >= 0 for value in values):
            self.refuse(name, "an integer, or one for each layer")
        return [int(value) for value in values[: self.layers()]]

    def floats(self, tensor: str) -> list[float]:
        from tokenloom.checkpoint.gguf_weights import weight_of  # every family imports this module, GGUF or not

        found = weight_of(self.tensors[tensor]) if tensor in self.tensors else None
        if not isinstance(found, Tensor):
            raise CheckpointError(f"{self.path} has no vector {tensor!r}. Convert the model again")
        self.taken.add(tensor)
        return found.floats().tolist()

    def sizes(self) -> ConfigFields:
        """Reads the sizes of a model with Llama's layout."""
        width, heads = self.count("embedding_length"), self.count("attention.head_count")
        head_dim = self.count("attention.key_length", default=width // heads)
        self.require("attention.value_length", head_dim, "the head size")
        return {
            "hidden_size": width,
            "num_hidden_layers": self.layers(),
            "num_attention_heads": heads,
            "head_dim": head_dim,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
        }

    def gpt2_sizes(self) -> ConfigFields:
        """Reads the sizes of a model with layer norms, under the names that GPT-2 and BLOOM give them."""
        return {
            "hidden_size": self.count("embedding_length"),
            "n_inner": self.count("feed_forward_length"),
            "n_layer": self.layers(),
            "n_head": self.count("attention.head_count"),
            "layer_norm_epsilon": self.number("attention.layer_norm_epsilon"),
        }

    def experts(self) -> ConfigFields:
        counts = dict.fromkeys(("num_experts", "num_local_experts"), self.count("expert_count"))
        return counts | {"num_experts_per_tok": self.count("expert_used_count")}

    def window(self, default: int = 0) -> ConfigFields:
        key = "attention.sliding_window"
        return {"sliding_window": (default if self.get(key) is None else self.size(key)) or None}

    def windows(self, period: int, default: int = 0) -> ConfigFields:
        """Reads which layers have a window. If the file does not say, the last of every `period` layers has none."""
        key, window = "attention.sliding_window_pattern", self.window(default)
        sliding = self.per_layer(key, period)
        if not isinstance(self.get(key), list):
            sliding = [not each or (i + 1) % each for i, each in enumerate(sliding)]
        return window | {"layer_types": [SLIDING if window["sliding_window"] and each else FULL for each in sliding]}

    def rope(self, truncate: bool = True) -> ConfigFields:
        """Reads `rope_parameters`. `truncate` is the family's own choice for YaRN, which older files do not store."""
        usual = 10000 if self._prefix in _BASE_MAY_BE_ABSENT else None
        base = {"rope_theta": self.number("rope.freq_base", default=usual, low=1)}
        kind = self.choice("rope.scaling.type", among=("none", "linear", "yarn", "longrope"), default="linear")
        factor = self.number("rope.scaling.factor", "rope.scale_linear", default=1) or 1
        if kind == "longrope" or "rope_factors_long.weight" in self.tensors:
            return base | {
                "rope_type": "longrope",
                "original_max_position_embeddings": self.count("rope.scaling.original_context_length"),
                "attention_factor": self.number("rope.scaling.attn_factor", default=1),
                **{f"{length}_factor": self.floats(f"rope_factors_{length}.weight") for length in ("short", "long")},
            }
        if kind == "yarn":
            return base | {"rope_type": kind, "factor": factor} | self._yarn(factor, truncate)
        is_plain = kind == "none" or factor == 1
        return base | ({"rope_type": "default"} if is_plain else {"rope_type": kind, "factor": factor})

    def _yarn(self, factor: float, truncate: bool) -> ConfigFields:
        """Reads YaRN's fields. The converter writes two of them under one key, which llama.cpp never reads.

        Transformers takes `attention_factor` as the gain, which YaRN makes more than 1. It ignores `attn_factor`, which
        other engines multiply the gain by, to lessen it.
        """
        stored = self.number("rope.scaling.yarn_attn_factor", default=1)
        magnitude = stored if stored > 1 else 1 + 0.1 * math.log(max(factor, 1))
        return {
            "original_max_position_embeddings": self.count("rope.scaling.original_context_length", "context_length"),
            "attention_factor": magnitude * self.number("rope.scaling.attn_factor", default=1),
            "beta_fast": self.number("rope.scaling.yarn_beta_fast", default=32),
            "beta_slow": self.number("rope.scaling.yarn_beta_slow", default=1),
            "truncate": self.flag("rope.scaling.yarn_truncate", default=truncate),
        }

    def partial_rope(self, head_dim: int) -> ConfigFields:
        """Reads `rope_parameters` and the rotated fraction of a head: a little high, as its product is floored."""
        rope, rotated = self.rope(), self.count("rope.dimension_count", default=head_dim)
        if rotated > head_dim or rotated % 2:
            self.refuse("rope.dimension_count", f"even, and at most the head size, {head_dim}")
        return rope | {"partial_rotary_factor": min((rotated + 0.25) / head_dim, 1)}

    def _changes_nothing(self, name: str, stored: Any) -> bool:
        values = stored if isinstance(stored, list) else [stored]
        if re.fullmatch(_HARMLESS, name) or (name.startswith("expert") and not self.values.get("expert_count")):
            return True
        if self._prefix + name == "qwen2.use_parallel_residual":  # Qwen1.5's files have it by a converter's mistake
            return True
        if name == "rope.freq_base_swa":
            return stored == self.values.get("rope.freq_base") or not self.values.get("attention.sliding_window")
        is_one = all(value == 1 for value in values)
        if name in _MUST_BE_ONE:
            return is_one
        return not any(values) or (is_one and re.fullmatch(_ONE_IS_NEUTRAL, name) is not None)

    def finish(self) -> None:
        """Refuses any key that was not read, unless it is off or is known to change nothing."""
        for key in self._file.metadata.values:
            if key.startswith(_ROTATED_WEIGHTS):
                self._file.metadata.refuse(key, "absent: Tokenloom does not apply these weights' Hadamard transform")
        for name, value in self.values.items():
            if name not in self._read and not self._changes_nothing(name, value):
                self.refuse(name, "absent: Tokenloom does not implement it for this architecture")
