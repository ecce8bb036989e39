"""Where the torch back end's tests run: on a GPU if there is one, and otherwise in Triton's interpreter."""

import torch

from support import native
from tokenloom.backends.torch import tiles, weights

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda:0" if ON_GPU else "cpu"


def random_packed(rng, format, rows, columns, device=DEVICE):
    """A matrix on the device, and the float64 [rows, columns] that it stands for."""
    layout, expected = native.random_matrix(native.PORTABLE, rng, format, rows, columns)
    read = tiles.read_packed if format["bits"] else tiles.read_floats
    return weights.stack(iter([read(torch.from_numpy(layout["data"]).to(device), layout)]), rows, None), expected


def as_float64(tensor):
    return tensor.double().cpu().numpy()
