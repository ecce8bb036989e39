"""What gguf_families.py needs for Qwen4 with experts, which the gguf package does not know."""

import re

ARCHITECTURE = "qwen4exp"
_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_OWNERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}


def metadata(model):
    config = model.config
    ratios = [config.indexer_compress_ratio * ("linear" not in kind) for kind in config.layer_types]
    keys = {"hyper_connection.count": config.hc_count, "hyper_connection.low_rank": config.hc_lowrank}
    keys |= {"attention.compress_ratios": ratios, "full_attention_interval": ratios.index(max(ratios)) + 1}
    indexer = {
        "head_count": config.indexer_n_heads,
        "key_length": config.indexer_head_dim,
        "top_k": config.indexer_budget,
    }
    keys |= {f"attention.indexer.{name}": value for name, value in indexer.items()}
    own = model.model.layers[layer := config.ple_layer_ids[0] - 1].ple.ple_embedding
    ngrams = {"layers": [layer], "ngram_size": own.ngram_size, "heads_per_ngram": own.heads_per_ngram}
    ngrams |= {"conv_kernel": config.ple_conv_kernel_size, "eos_token_id": own.eos_token_id}
    ngrams |= {"head_offsets": own.head_offsets, "head_vocab_sizes": own.head_vocab_sizes}
    keys["embedding_length_per_layer_input"] = own.ngram_embedding.embedding_dim
    keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    return keys | {f"ple.{name}": value for name, value in ngrams.items()}, own.layer_multipliers.tolist()


def rearranged(config, layer, part, tensor):
    """Returns None for the tensors that Qwen3.5 has too."""
    block, words = "" if layer is None else f"blk.{layer}.", part.removeprefix("model.").split(".")
    if words[0] in _OWNERS:
        return {f"{block}{_OWNERS[words[0]]}_{_PARTS[words[1]]}.weight": tensor}
    if "ple_embedding" in part:
        return {"per_layer_token_embd.weight": tensor} if part.endswith("weight") else {}
    if words[0] == "ple":
        return {f"{block}ple_{words[1].removesuffix('_proj')}.weight": tensor.squeeze()}
    if "index_qk_proj" in part:
        halves = tensor.tensor_split([config.indexer_n_heads * config.indexer_head_dim])
        return {f"{block}indexer.{each}_proj.weight": half for each, half in zip("qk", halves, strict=True)}
    if match := re.search(r"indexer\.([qk])_layernorm", part):
        return {f"{block}indexer.{match[1]}_norm.weight": tensor}
    return None
