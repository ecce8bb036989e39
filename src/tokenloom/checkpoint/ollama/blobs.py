"""Gives a GGUF file that Ollama's converter wrote the keys and tensor names that llama.cpp's would have.

Such files also travel outside Ollama's folders, so every GGUF file passes through here.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.ollama.tokenizers import is_ollamas
from tokenloom.errors import CheckpointError

# The parts for images and sound, and a drafting head in a layout that Ollama has given up.
_OTHER_PARTS = ("v.", "mm.", "a.", "model.vision_tower.", "mtp.")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "norm_top_k_prob": "expert_weights_norm",
}
_LAYER_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
}
_IN_LAYER = re.compile(r"(blk\.\d+\.)(.*)")
_GEMMA3_SCALED = (34, 48, 62)  # the layers of the 4B, 12B and 27B models


class _Blob:
    """A file's architecture, that architecture's keys without their prefix, its other keys and its tensors."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.stored, self.architecture, self.is_ollamas = file.metadata, architecture, is_ollamas(file.metadata)
        self._value_types, prefix = file.value_types, f"{architecture}."
        self.keys = {key.removeprefix(prefix): v for key, v in self.stored.values.items() if key.startswith(prefix)}
        self.others = {key: value for key, value in self.stored.values.items() if not key.startswith(prefix)}
        self.tensors = {name: each for name, each in file.tensors.items() if not name.startswith(_OTHER_PARTS)}

    def rename(self, old: str, new: str) -> None:
        if old in self.tensors and new not in self.tensors:
            self.tensors[new] = replace(self.tensors.pop(old), name=new)

    def key_from_shape(self, key: str, tensor: str, axis: int) -> None:
        """Sets a key to a size of the first layer that has the tensor."""
        shapes = (each.shape for name, each in self.tensors.items() if name.endswith(f".{tensor}.weight"))
        if len(shape := next(shapes, ())) > axis:
            self.keys[key] = shape[axis]

    def file(self) -> GgufFile:
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        values = self.others | own | {"general.architecture": self.architecture}
        types = {key: kinds for key, kinds in self._value_types.items() if values.get(key) is self.stored.get(key)}
        return GgufFile(Config(self.stored.path, values), self.tensors, types)


def _llama(blob: _Blob) -> None:
    if head_dim := blob.keys.pop("attention.head_dim", None):
        blob.keys.setdefault("attention.key_length", head_dim)
        blob.keys["rope.dimension_count"] = head_dim  # it is stored as the width over the heads, even if they differ
    if blob.is_ollamas and "block_count" in blob.keys and "rope.freq_base" not in blob.keys:
        wanted = "given: Ollama loses it from a config that Transformers 5 wrote. Load the folder that it was made from"
        blob.stored.refuse("llama.rope.freq_base", wanted)


def _phi3(blob: _Blob) -> None:
    blob.tensors = {name: each for name, each in blob.tensors.items() if each.shape != (0,)}  # factors, with no scaling


def _gemma3(blob: _Blob) -> None:
    """What is missing is filled in only for the published sizes, whose values are known."""
    if blob.is_ollamas and blob.keys.get("block_count") in _GEMMA3_SCALED:
        scaling = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        blob.keys = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, **scaling, **blob.keys}
    # The converter that wrote this key also gave Gemma 2's cap to models that have none.
    if blob.stored.get("gemma3.rope.global.freq_base") and blob.keys.get("final_logit_softcapping") == 30:
        del blob.keys["final_logit_softcapping"]
    if "dense.0.weight" in blob.tensors:
        blob.architecture = "gemma-embedding"
        blob.rename("dense.0.weight", "dense_2.weight")
        blob.rename("dense.1.weight", "dense_3.weight")


def _gpt_oss(blob: _Blob) -> None:
    if "blk.0.ffn_gate_up_exps.weight" in blob.tensors:
        raise CheckpointError(f"{blob.stored.path} has the experts' layout of Ollama's first gpt-oss. Pull it again")
    blob.architecture = "gpt-oss"
    blob.keys.setdefault("rope.scaling.type", "yarn")
    blob.key_from_shape("expert_feed_forward_length", "ffn_gate_exps", 1)


def _qwen3_moe(blob: _Blob) -> None:
    if blob.is_ollamas:
        blob.key_from_shape("expert_feed_forward_length", "ffn_gate_exps", 1)


def _mistral3(blob: _Blob) -> None:
    if blob.keys.get("rope.scaling.mscale") == 1:  # which llama.cpp takes for granted
        del blob.keys["rope.scaling.mscale"]
    # The first converter for Ministral 3 kept only the original window of its YaRN.
    windows = blob.keys.get("rope.scaling.original_context_length"), blob.keys.get("context_length")
    if blob.is_ollamas and windows == (16384, 262144):
        scaling = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0, "rope.scaling.yarn_log_multiplier": 1.0}
        blob.keys = {"attention.temperature_scale": 0.1, **scaling, **blob.keys}
    elif blob.is_ollamas and windows[0] and "rope.scaling.factor" not in blob.keys:
        blob.stored.refuse("mistral3.rope.scaling.factor", "given with the original window. Pull or create it again")


def _delta_nets(blob: _Blob) -> None:
    heads = blob.keys.get("attention.head_count_kv")
    if isinstance(heads, list) and all(type(each) is int for each in heads) and len({*heads} - {0}) == 1:
        blob.keys["attention.head_count_kv"] = max(heads)
        if 0 in heads:
            blob.keys.setdefault("attention.recurrent_layers", [not each for each in heads])
    if blob.architecture == "qwen35moe" and "blk.0.ssm_ba.weight" in blob.tensors:
        blob.architecture, blob.others["tokenizer.ggml.pre"] = "qwen3next", "qwen2"
    usual = blob.architecture != "qwen3next"
    if blob.keys.pop("ssm.v_head_reordered", usual) != usual:
        blob.stored.refuse(f"{blob.stored.get('general.architecture')}.ssm.v_head_reordered", str(usual))


def _lfm2(blob: _Blob) -> None:
    blob.rename("output_norm.weight", "token_embd_norm.weight")
    if blob.is_ollamas:  # it may be the config's, which the model scales
        blob.key_from_shape("feed_forward_length", "ffn_gate", 0)


def _nemotron_h(blob: _Blob) -> None:
    if blob.architecture == "nemotron_h_omni":
        blob.architecture = "nemotron_h_moe" if blob.keys.get("expert_count") else "nemotron_h"
    blob.key_from_shape("moe_latent_size", "ffn_latent_down", 0)


def _glm4_moe_lite(blob: _Blob) -> None:
    """Its two pairs of lengths, those of a head and those of the compressed cache, have each other's names."""
    blob.architecture, keys = "deepseek2", blob.keys
    for name in ("attention.key_length", "attention.value_length"):
        keys[name], keys[f"{name}_mla"] = keys.get(f"{name}_mla"), keys.get(name)
    keys["attention.head_count_kv"] = 1


_MENDERS: dict[str, Callable[[_Blob], None]] = {
    "llama": _llama,
    "phi3": _phi3,
    "gemma3": _gemma3,
    "gptoss": _gpt_oss,
    "mistral3": _mistral3,
    "glm4moelite": _glm4_moe_lite,
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _delta_nets),
    **dict.fromkeys(("lfm2", "lfm2moe"), _lfm2),
    **dict.fromkeys(("nemotron_h_moe", "nemotron_h_omni"), _nemotron_h),
}


def as_llama_cpps(file: GgufFile) -> GgufFile:
    if not isinstance(architecture := file.metadata.get("general.architecture"), str) or architecture == "clip":
        return file
    blob = _Blob(file, architecture)
    for old in _KEYS.keys() & blob.keys.keys():
        blob.keys.setdefault(_KEYS[old], blob.keys.pop(old))
    if blob.keys.get("rope.scaling.type") in ("", "default"):
        del blob.keys["rope.scaling.type"]
    for match in filter(None, map(_IN_LAYER.fullmatch, list(blob.tensors))):
        blob.rename(match[0], match[1] + _LAYER_TENSORS.get(match[2], match[2]))
    if architecture in _MENDERS:
        _MENDERS[architecture](blob)
    return blob.file()
