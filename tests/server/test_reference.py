"""docs/server-api.md names every route, field and metric."""

import re
from itertools import chain

import pydantic
import pytest
from support import manual
from support.scripts import TEMPLATE
from support.server import app_of, send

import tokenloom
from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.openai.routes import openai_api
from tokenloom.api.sampling import SPELLINGS

OPENAI = openai_api()
PAGE = manual.text("server-api.md")
CHAT = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/infill": {"input_prefix": "Hi", "input_suffix": "!"},
    "/v1/embeddings": {"input": "Hi"},
    **{f"/v{version}/rerank": {"query": "Hi", "documents": ["Hi"]} for version in (1, 2)},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
}


def test_routes(toy):
    with app_of(toy("llama")) as (access, _):
        routes = [route for _, app in access.apps for route in app.routes]
    served = {f"{method} {route.path_format}" for route in routes for method in route.methods - {"HEAD"}}
    assert served == set(re.findall(r"`((?:GET|POST|DELETE) /[^`]*)`", PAGE + manual.text("other-apis.md")))


@pytest.mark.parametrize("path", OPENAI.posts)
def test_request_fields(actor_folder, encoder_toy, path):
    """Other servers' spellings, and fields that are only ever refused, need not be listed."""
    fields, refused = Fields(BODIES[path]), set()
    fields.unsupported = lambda name, *neutral, why="": refused.add(name)
    encoder = {"embeddings": "bert", "rerank": "bert-reranker"}.get(path.rpartition("/")[2])
    with tokenloom.load(encoder_toy(encoder) if encoder else actor_folder, chat_template=TEMPLATE) as model:
        OPENAI.posts[path](ServedModel(model, "toy"), fields)
    assert BODIES[path].keys() < fields.known
    assert manual.unnamed(fields.known - refused - {*chain(*SPELLINGS.values())}, PAGE) == []


def additions(value):
    """The names that OpenAI's own types lack, at any depth."""
    if isinstance(value, list):
        return {name for item in value for name in additions(item)}
    if isinstance(value, pydantic.BaseModel):
        return {*value.model_extra, *additions(list(vars(value).values()))}
    return set()


def test_reply_fields(lax_client, toy_server):
    thinking = {"model": "any", "extra_body": {"template_args": {"say": "<think>a</think>b"}}}
    tokens = {"logprobs": 1, "extra_body": {"return_tokens": True}}
    added = additions(
        [
            lax_client.chat.completions.create(messages=CHAT, logprobs=True, **thinking),
            lax_client.responses.create(input="Hi", **thinking),
            lax_client.completions.create(model="any", prompt="Hi", max_tokens=1, **tokens),
            *lax_client.models.list(),
        ]
    )
    added |= {*send(toy_server, "/tokenize", BODIES["/tokenize"])[2]}
    assert added >= {"reasoning_content", "timings", "context_length"}
    assert manual.unnamed(added, PAGE) == []


def test_metrics(toy_server):
    names = re.findall(r"# TYPE tokenloom_(\w+)(?<!_created) ", send(toy_server, "/metrics")[2])
    assert "requests_open" in names
    assert manual.unnamed(names, PAGE) == []
