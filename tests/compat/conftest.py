import pytest
import torch

from .helpers import EOS, spell, write_parrot


@pytest.fixture(autouse=True, scope="package")
def _exact_precision_and_one_torch_thread():
    """More threads only slow a toy down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_COMPAT_PRECISION", "exact")
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def parrot(copy_of):
    """The folder of a Llama that answers anything with the given text, a byte at a time, and then ends."""

    def write(text):
        folder = copy_of("llama")
        write_parrot(folder, [*spell(folder, text), EOS])
        return folder

    return write
