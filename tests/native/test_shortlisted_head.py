"""A head computes the tiles that its sequences' shortlists mark, with the same bits as the whole product."""

import numpy as np
import pytest
from support import native


def head(runtime, matrix, x, residual, *shortlists, is_head=True):
    out = np.full(residual.shape, np.nan, np.float32)
    buffers = {"in": x, "out": out, "residual": residual}
    args = {name: native.rows(data, wanted_only=True) for name, data in buffers.items()}
    args |= {"parts": [{"matrix": matrix}], "activation": "none", "head": is_head}
    count = len(x) // len(shortlists)
    sequences = [native.sequence(count, wanted=count, shortlist=each) for each in shortlists]
    native.run(runtime, "linear", args, *sequences, native.sequence(3))
    return out


@pytest.mark.parametrize("name", ["bfloat16", "8-bit", "6-bit-sub-scales"])
@pytest.mark.parametrize(("tokens", "marked"), [(1, [[*range(85), 130, 196]]), (6, [[20], [100, 127]]), (270, [[40]])])
def test_only_marked_tiles_are_computed(runtime, name, tokens, marked):
    rng, width = np.random.default_rng(0), 197
    matrix = native.random_matrix(runtime, rng, native.FORMATS[name], width, 256)[0]
    x, residual = (rng.standard_normal((tokens, columns)).astype(np.float32) for columns in (256, width))
    shortlists = [np.packbits(np.isin(np.arange(224), ids), bitorder="little") for ids in marked]
    whole = head(runtime, matrix, x, residual, *shortlists, is_head=False)
    computed = np.isin(np.arange(width) // 16, np.concatenate(marked) // 16)
    expected = np.where(computed, whole, np.float32(-1e20))
    native.assert_same_bits(head(runtime, matrix, x, residual, *shortlists), expected)
    native.assert_same_bits(head(runtime, matrix, x, residual, *shortlists[1:], None), whole)
    with pytest.raises(ValueError, match="shortlist"):
        head(runtime, matrix, x, residual, shortlists[0][:24])
