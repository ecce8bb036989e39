"""Toy models with outlier channels planted in them."""

import shutil

import torch

from support import toys

PLACES = ("qkv", "o", "gate-up", "down", "head", "residual-of-a-few", "down-of-a-few")
_NORMS = {
    "qkv": ("input_layernorm",),
    "gate-up": ("pre_feedforward_layernorm", "post_attention_layernorm"),
}


def _channels(width):
    return [3, width // 2 + 1, width - 2]


def _scale_gains(norm, channels, factor):
    offset = int(type(norm).__name__ in toys.ZERO_CENTRED)
    norm.weight[channels] = (norm.weight[channels] + offset) * factor - offset


def _enlarge_norm(norm, readers, factor):
    """`readers` are matrices whose last axis meets its output."""
    channels = _channels(len(norm.weight))
    _scale_gains(norm, channels, factor)
    for reader in readers:
        reader[..., channels] /= factor


def _matrices(module, *leaves):
    named = ((key.removesuffix(".weight").split(".")[-1], each) for key, each in module.named_parameters())
    return [each for leaf, each in named if leaf in leaves]


def _mlps(layer):
    """The gates, ups and downs of its MLP, or of all its experts."""
    gates, ups = _matrices(layer, "gate_proj"), _matrices(layer, "up_proj")
    halves = [fused.chunk(2, -2) for fused in _matrices(layer, "gate_up_proj")] or zip(gates, ups, strict=True)
    return [(*pair, down) for pair, down in zip(halves, _matrices(layer, "down_proj"), strict=True)]


def _plant_in_layer(layer, config, place, factor):
    if place in _NORMS:
        norm = next(getattr(layer, name) for name in _NORMS[place] if hasattr(layer, name))
        readers = ("q_proj", "k_proj", "v_proj", "qkv_proj")
        readers = readers if place == "qkv" else ("gate_proj", "up_proj", "gate_up_proj", "gate")
        _enlarge_norm(norm, _matrices(layer, *readers), factor)
    elif place == "many-values":  # each comes again for every query head of its group
        attention = layer.self_attn
        attention.v_proj.weight.view(-1, attention.head_dim, config.hidden_size)[:, 1::10] *= factor
        attention.v_proj.bias.view(-1, attention.head_dim)[:, 1::10] *= factor
        attention.o_proj.weight.view(config.hidden_size, -1, attention.head_dim)[..., 1::10] /= factor
    elif place == "key-bias":  # in each head's slowest rotary channel, where it adds much the same to every score
        attention = layer.self_attn
        attention.k_proj.bias.view(-1, attention.head_dim)[:, -1] = factor
        attention.q_proj.bias.view(-1, attention.head_dim)[:, -1] = 30
    elif place == "o":
        (values,), output = _matrices(layer, "v_proj", "qkv_proj"), layer.self_attn.o_proj.weight
        dim, group = layer.self_attn.head_dim, config.num_attention_heads // config.num_key_value_heads
        values[-3] *= factor
        output[:, [-3 - head * dim for head in range(group)]] /= factor
    elif place.startswith("down"):
        for gate, up, down in _mlps(layer):
            channels = _channels(down.shape[-1])
            up[..., channels, :] *= factor
            down[..., channels] /= factor
            if place == "down-of-a-few":  # a steep gate is shut on half the tokens, and far open on some
                gate[..., channels, :] *= 8
                down[..., channels] /= 8


def _plant_before_head(model, factor):
    """Two massive channels that the final norm's weights do not show. Their columns add much the same to each logit."""
    norm, head, seen = model.model.norm, model.lm_head.weight, []
    with norm.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0])):
        model(torch.tensor([toys.random_ids(20)]))
    model.model.layers[-1].mlp.down_proj.bias[[7, 40]] += factor * seen[0].square().mean().sqrt()
    norm.weight *= (1 + 2 * factor**2 / len(norm.weight)) ** 0.5
    head[:, [7, 40]] = head[:, [7, 40]] / factor + head.std()


def write_planted(source, folder, places, factor, dtype=torch.float32):
    """Makes a few channels `factor` times as large at each place.

    Their weights shrink to match, as in trained models, so that the other channels still decide the logits.
    """
    model = toys.oracle(source).requires_grad_(False)
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    for place in places:
        for layer in model.model.layers:
            _plant_in_layer(layer, model.config, place, factor)
        if place == "head":
            _enlarge_norm(model.model.norm, [head], factor)
        elif place == "last-residual":
            _plant_before_head(model, factor)
        elif place == "residual-of-a-few":
            embedding[3::10, 9] += factor * embedding.std()
            if head is embedding:
                _scale_gains(model.model.norm, [9], 1 / factor)
    model.to(dtype).save_pretrained(folder)
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder
