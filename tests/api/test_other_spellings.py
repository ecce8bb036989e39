"""Other servers' names for what we can do, and wishes for thinking."""

import json

import pytest
from support.actors import ASK
from support.chat_templates import source_of
from support.server import send

import tokenloom
from tokenloom.api.fields import Fields
from tokenloom.api.openai.chat import read_chat
from tokenloom.tokenizer import codec_of

OURS = {"max_tokens": 12, "seed": 1, "ignore_eos": True}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 3.0, "repeat_last_n": 64}, {"repetition_penalty": 3.0}),
        ({"repeat_penalty": 3.0, "repeat_last_n": 0}, {}),
        ({"max_tokens": None, "n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": -1, "top_k": -1, "mirostat": 0, "typical_p": 1, "cache_prompt": True, "stop": [""]}, {}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {70: 100}}),
        ({"guided_choice": ["a.b", "c"]}, {"regex": r"a\.b|c"}),
        ({"guided_json": json.dumps({"const": 7})}, {"json_schema": {"const": 7}}),
    ],
)
def test_another_spelling_gives_the_same_reply(toy_server, model, theirs, ours):
    reply = send(toy_server, "/v1/completions", {"prompt": "Hello"} | OURS | theirs)[2]
    assert reply["choices"][0]["text"] == model.generate("Hello", **OURS | ours).text


@pytest.mark.parametrize(
    ("template", "wish", "shown"),
    [
        ("openai-gpt-oss-120b", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("openai-gpt-oss-120b", {"reasoning": {"effort": "minimal"}}, "Reasoning: low"),
        ("openai-gpt-oss-120b", {"reasoning_effort": "none"}, "Reasoning: low"),
        ("Qwen-Qwen3-0.6B", {"reasoning_effort": "none"}, "<think>\n\n</think>"),
        ("Qwen-Qwen3-0.6B", {"thinking": {"type": "disabled"}}, "<think>\n\n</think>"),
        ("deepseek-ai-DeepSeek-V3.1", {"reasoning_effort": "low"}, "<think>$"),
    ],
)
def test_an_effort_reaches_a_published_template(toy, template, wish, shown):
    with tokenloom.load(toy("llama"), chat_template=source_of(template)) as model:
        [messages], options = read_chat(Fields({"messages": ASK} | wish), codec_of(model))
        plain, wished = (model.encode(messages, template_args=each) for each in (None, options["template_args"]))
        assert shown in model.decode(wished).rstrip() + "$"
        assert shown not in model.decode(plain).rstrip() + "$"
