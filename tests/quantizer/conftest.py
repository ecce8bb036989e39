import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Rounding is many small steps, and each would wait for a thread that another test has the core of."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
