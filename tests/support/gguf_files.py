"""Writes GGUF files with the gguf package, and reads them back into transformers with it."""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from support import gguf_blocks, toys, vocabularies
from support.formats import rotary_pairs

SIMPLE = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]
KINDS = [*SIMPLE, *gguf_blocks.SCALES_AT, "MXFP4"]
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2, "bloom": gguf.MODEL_ARCH.BLOOM}


def encode(values, kind, rng):
    if kind in gguf_blocks.SCALES_AT:  # the package cannot write these
        return gguf_blocks.random_blocks(kind, rng, values.shape)
    return gguf.quantize(np.ascontiguousarray(values), Type[kind])


def _as_stored(config, name, tensor):
    """What llama.cpp's converter does to a tensor."""
    if "q_proj" in name or "k_proj" in name:
        return rotary_pairs(tensor, config.num_attention_heads if "q_proj" in name else config.num_key_value_heads)
    if "query_key_value" in name:
        return torch.cat(tensor.reshape(config.n_head, 3, -1).unbind(1)).reshape(tensor.shape)
    return tensor.t() if ".c_" in name else tensor


def _named(model):
    """The state's names, each with its GGUF name."""
    config = model.config
    names = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, _ in model.named_parameters():
        short = name.removeprefix("transformer.") if config.model_type == "bloom" else name
        yield name, names.get_name(short, try_suffixes=(".weight", ".bias"))


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(folder, path, kinds=("F32",), *, tensors_per_part=0, edit=lambda writer: None):
    """Matrices take the `kinds` in turn. `edit` sees the writer last. Returns the files."""
    model, rng = toys.oracle(folder), np.random.default_rng(0)
    config, state = model.config, model.state_dict()
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, config.model_type, split_max_tensors=tensors_per_part)
    writer.add_context_length(getattr(config, "max_position_embeddings", config.hidden_size))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "llama":
        rope = config.rope_parameters
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "llama3":
            plain = rope["rope_theta"] ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
            writer.add_tensor("rope_freqs.weight", np.float32(plain / model.model.rotary_emb.inv_freq.numpy()))
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    vocabularies.add_gguf_tokenizer(writer, folder)
    matrices = 0
    for name, stored in _named(model):
        values = _as_stored(config, name, state[name]).numpy()
        kind = kinds[matrices % len(kinds)] if values.ndim == 2 else "F32"
        matrices += values.ndim == 2
        gguf_blocks.add_tensor(writer, stored, encode(values, kind, rng), kind)
    edit(writer)
    paths = writer.format_shard_names(path)
    finish(writer)
    return paths


def decoded(folder, paths):
    """The folder's model with the files' weights, and the types of their matrices."""
    model = toys.oracle(folder)
    tensors = {tensor.name: tensor for path in paths for tensor in gguf.GGUFReader(path).tensors}
    if "output.weight" in tensors:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    state = model.state_dict()
    for name, stored in _named(model):
        values = gguf_blocks.decode(tensors[stored].data, tensors[stored].tensor_type.name)
        places = _as_stored(model.config, name, torch.arange(state[name].numel()).reshape(state[name].shape))
        state[name].view(-1)[places.flatten()] = torch.tensor(values).flatten()
    return model, {tensor.tensor_type.name for tensor in tensors.values() if len(tensor.shape) == 2}
