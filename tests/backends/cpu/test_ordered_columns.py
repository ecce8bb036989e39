"""The operation that joins a drafting head's inputs and puts its logits in order."""

import numpy as np
import pytest
from support.native import rows, run, sequence


def test_columns_are_copied_in_the_order_given_and_a_negative_one_is_left(runtime):
    x, out = np.arange(6, dtype=np.float32).reshape(2, 3), np.full((2, 4), 9, np.float32)
    args = {"in": rows(x), "out": rows(out)}
    run(runtime, "columns", args | {"order": np.int32([2, -1, 0, 2])}, sequence(2))
    assert out.tolist() == [[2, 9, 0, 2], [5, 9, 3, 5]]
    for order in ([0, 1, 2, 3], [0, 1, 2]):
        with pytest.raises(ValueError, match="order"):
            run(runtime, "columns", args | {"order": np.int32(order)}, sequence(2))
