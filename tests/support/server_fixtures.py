"""A rigged server and its clients, for the tests of the server and of the APIs."""

import openai
import pytest

from support import rigged_server
from support.actors import write_model
from support.scripts import scripted
from support.server import serving


@pytest.fixture(scope="session")
def start_rigged(toy):
    return lambda *flags: serving(toy("llama"), *flags, launcher=[rigged_server.__file__])


@pytest.fixture(scope="session")
def toy_server(start_rigged):
    with start_rigged() as url:
        yield url


@pytest.fixture
def client(toy_server):
    """It checks every reply against its own types."""
    with openai.OpenAI(
        base_url=f"{toy_server}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
def lax_client(client):
    """For /v1/completions, whose types allow neither a chunk without a finish reason nor a first token's null."""
    with openai.OpenAI(base_url=client.base_url, api_key="none", max_retries=0) as lax:
        yield lax


@pytest.fixture(scope="session")
def actor_folder(tmp_path_factory):
    markers = ["<|turn|>", "<|done|>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    return write_model(tmp_path_factory.mktemp("actor"), dict.fromkeys(markers, True))


@pytest.fixture(scope="session")
def actor(actor_folder, tmp_path_factory):
    """A server whose model follows a script."""
    with scripted(actor_folder, tmp_path_factory.mktemp("script")) as url:
        yield url
