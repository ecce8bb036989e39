import json
import struct

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH = 64


def write_llama(folder, seed):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    config = {"model_type": "llama", "vocab_size": 256, "max_position_embeddings": 32768, "eos_token_id": None}
    config |= {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    products = [*(f"self_attn.{each}" for each in "qkvo"), *(f"mlp.{each}" for each in ("gate", "up", "down"))]
    shapes = {"model.embed_tokens": [256, WIDTH], "lm_head": [256, WIDTH], "model.norm": [WIDTH]}
    shapes |= {f"model.layers.0.{each}_layernorm": [WIDTH] for each in ("input", "post_attention")}
    shapes |= {f"model.layers.0.{each}_proj": [WIDTH, WIDTH] for each in products}
    header, data, rng = {}, b"", np.random.default_rng(seed)
    for name, shape in shapes.items():
        start, data = len(data), data + (rng.random(shape, np.float32) - np.float32(0.5)).tobytes()
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(
        struct.pack("<Q2048s", 2048, json.dumps(header).ljust(2048).encode()) + data
    )
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    return folder


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A folder whose name no one code page can spell."""
    (folder := tmp_path / "Zoë's 模型").mkdir()
    monkeypatch.setenv("TOKENLOOM_CACHE", str(folder / "cache"))
    return folder


@pytest.fixture
def tiny(home):
    """A Llama with random weights, whose tokens are bytes and whose replies never end."""
    return write_llama(home / "tiny modèle", 0)


@pytest.fixture
def other(home):
    return write_llama(home / "other", 1)
