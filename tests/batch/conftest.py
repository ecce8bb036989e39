import shutil

import pytest
from support import toys

import tokenloom


@pytest.fixture(scope="session")
def gentle(toy, tmp_path_factory):
    """The toy Llama, with the sampling defaults that the commands give it."""
    folder = shutil.copytree(toy("llama"), tmp_path_factory.mktemp("gentle") / "llama")
    toys.edit_json(folder / "generation_config.json", temperature=0.8, top_k=40, top_p=0.95)
    with tokenloom.load(folder, threads=1) as loaded:
        yield loaded
