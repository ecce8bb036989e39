"""Where the torch back end's tests run: on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import torch

from support import native, toys
from tokenloom.backends.torch import tiles, weights

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"
KERNEL_FORMATS = [name for name, format in native.FORMATS.items() if format["bits"] > 1 and "coding" not in format]


def random_packed(rng, format, rows, columns, device=DEVICE):
    """A matrix on the device, and the float64 [rows, columns] that it stands for."""
    layout, expected = native.random_matrix(native.PORTABLE, rng, format, rows, columns)
    read = tiles.read_packed if format["bits"] else tiles.read_floats
    return weights.stack(iter([read(torch.from_numpy(layout["data"]).to(device), layout)]), rows, None), expected


def assert_decodes_as_transformers(model, folder, ids, prompt=17, steps=22):
    """All logits at once, then tokens one by one from the cache: past the window, and past a page that it leaves."""
    written = model.generate(ids[:prompt], max_tokens=steps, seed=1, logprobs=0, ignore_eos=True, speculate=False)
    text = [*ids[:prompt], *written.token_ids]
    expected = toys.oracle_logits(folder, text)
    np.testing.assert_allclose(model.logits(text), expected, atol=1e-3)
    logprobs = torch.tensor(expected).log_softmax(1)[range(prompt - 1, len(text) - 1), text[prompt:]]
    np.testing.assert_allclose([token.logprob for token in written.tokens], logprobs, atol=1e-3)
    return text, expected


def as_float64(tensor):
    return tensor.double().cpu().numpy()
