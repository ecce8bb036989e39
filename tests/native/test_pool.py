"""How work is divided between threads."""

import numpy as np
import pytest
from support import native
from support.native import FORMATS, rows, sequence

from tokenloom.backends.cpu.runtime import Runtime, choose_isa


def pieces(op, args, one_sequence):
    """Less the one task that takes the token in."""
    program, tasks = Runtime(1, choose_isa()).program(), np.zeros(1, np.int64)
    program.add(op, args)
    program.run({"sequences": [one_sequence], "tasks": tasks})
    return tasks[0] - 1


def zeros(width):
    return rows(np.zeros((1, width), np.float32))


@pytest.mark.parametrize(("heights", "gated"), [([4096], False), ([4096, 1024, 1024], False), ([11008] * 2, True)])
def test_a_7b_matrix_keeps_64_cores_busy_on_one_token(heights, gated):
    parts = [{"matrix": native.empty_matrix(FORMATS["4-bit"], height, 4096)} for height in heights]
    args = {"in": zeros(4096), "out": zeros(sum(heights) // (1 + gated)), "parts": parts, "gated": gated}
    assert pieces("linear", args | {"activation": "none"}, sequence(1)) >= 64


@pytest.mark.parametrize(("key_heads", "depth"), [(32, 256), (8, 1792), (1, 16128)])
def test_long_attention_keeps_64_cores_busy_on_one_token(key_heads, depth):
    args = {
        "in": zeros((32 + 2 * key_heads) * 128),
        "out": zeros(4096),
        "heads": 32,
        "key_heads": key_heads,
        "dim": 128,
    }
    args |= {"scale": 1.0, "element_bytes": 2, "cache": np.zeros((depth + 16) * key_heads * 520, np.uint8)}
    assert pieces("attention", args, sequence(1, depth)) >= 64
