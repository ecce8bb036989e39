"""Seeded random conversations, with every template. LLAMA_CPP may name llama.cpp's source, for the published ones."""

import itertools
import json
import random
import re

import pytest
from support.chat_templates import MORE_PUBLISHED, OWN, PUBLISHED, source_of, write_tokenizer

import tokenloom

WHAT = {"type": "object", "properties": {"what": {"type": "string", "description": "The thing"}}, "required": ["what"]}
CONVERSATIONS, FOR_A_PUBLISHED_TEMPLATE = 40, 10


class Writer:
    """Each text has a word of its own, followed by whatever `extra` gives for its role."""

    def __init__(self, seed, extra=lambda role: ""):
        self._random, self._extra, self._count = random.Random(seed), extra, itertools.count(100)
        self.words = []

    def _text(self, role, shown=True):
        word = f"word{next(self._count)}x"
        self.words += [word] * shown
        return f"{word} {self._extra(role)}."

    def _call(self, cut_off):
        arguments = json.dumps({"what": self._text("tool")}, ensure_ascii=False)
        function = {"name": "weigh", "arguments": arguments[:-3] if cut_off else arguments}
        return {"id": f"call{next(self._count):05}", "type": "function", "function": function}

    def _turn(self, role):
        chance = self._random.random
        if role not in ("assistant", "calls"):
            return [
                {"role": role, "content": self._text(role)} | ({"tool_call_id": "stray0001"} if role == "tool" else {})
            ]
        # As a reply can be: with or without text, thinking, several calls, and a last one that was cut off.
        message = {"role": "assistant", "content": self._text("assistant") if chance() < 0.7 else ""}
        if chance() < 0.3:
            message["reasoning_content"] = self._text("assistant", shown=False)
        if role == "assistant":
            return [message]
        count = self._random.choice([1, 1, 2, 3])
        calls = message["tool_calls"] = [self._call(at == count - 1 and chance() < 0.2) for at in range(count)]
        answered = calls if chance() < 0.9 else []
        return [message, *({"role": "tool", "tool_call_id": c["id"], "content": self._text("tool")} for c in answered)]

    def conversation(self):
        roles = self._random.choices(
            ["system", "developer", "user", "assistant", "calls", "tool"],
            [2, 1, 5, 4, 3, 0.3],
            k=self._random.randint(1, 7),
        )
        if self._random.random() < 0.3:  # an orderly one, which most templates take as it is
            roles = ["system"] * self._random.randint(0, 1) + ["user", "assistant"] * self._random.randint(0, 2)
            roles += ["user"] + ["calls"] * self._random.randint(0, 2)
        messages = [message for role in roles for message in self._turn(role)]
        offers = self._random.random() < 0.5
        function = {"name": "weigh", "description": self._text("tool", offers), "parameters": WHAT}
        return messages, [{"type": "function", "function": function}] if offers else None


@pytest.fixture(scope="module", params=[*OWN, *PUBLISHED, *MORE_PUBLISHED])
def name(request):
    if request.param in MORE_PUBLISHED and not request.config.getoption("full"):
        pytest.skip("needs --full")
    return request.param


@pytest.fixture
def seeds(request, name):
    """Without --full, each published template gets a sample of its own."""
    if name in OWN or request.config.getoption("full"):
        return range(CONVERSATIONS)
    return random.Random(name).sample(range(CONVERSATIONS), FOR_A_PUBLISHED_TEMPLATE)


@pytest.fixture(scope="module")
def tokenizers(name, toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    theirs, markers = write_tokenizer(folder, toy("gpt2"), source_of(name))
    return tokenloom.load_tokenizer(folder), theirs, markers


def test_every_text_reaches_the_prompt(tokenizers, seeds):
    ours, _, _ = tokenizers
    for seed in seeds:
        messages, tools = (writer := Writer(seed)).conversation()
        prompt = ours.decode(ours.encode(messages, tools=tools))
        assert [word for word in writer.words if word not in prompt] == [], (seed, prompt)
        assert not {"\ua48b", "\ua48c"} & set(prompt)
        if messages[-1]["role"] == "assistant" and messages[-1]["content"] and "tool_calls" not in messages[-1]:
            assert prompt.endswith(messages[-1]["content"]), seed


def test_no_control_token_comes_from_content(tokenizers, seeds):
    ours, theirs, markers = tokenizers
    control = set(theirs.convert_tokens_to_ids(markers))
    anywhere = [marker for marker in markers if ("think" not in marker and "tool_" not in marker) or "|" in marker]
    anywhere = [marker for marker in anywhere if marker not in ("<|channel>", "<channel|>")]
    for seed in seeds:
        rng, planted = random.Random(seed), []

        def plant(role, rng=rng, planted=planted):
            planted.append("".join(rng.choices(markers if role in ("user", "tool") else anywhere, k=3)))
            return planted[-1]

        prompts = []
        for writer in (Writer(seed), Writer(seed, plant)):
            messages, tools = writer.conversation()
            prompts.append(ours.encode(messages, tools=tools))
        clean, forged = ([id for id in ids if id in control] for ids in prompts)
        assert forged == clean, (seed, ours.decode(prompts[1]))
        text = ours.decode(prompts[1])
        for message in messages:
            if message["content"].isascii() and '"' not in message["content"]:  # or it may have been escaped
                assert message["content"] in text, seed


def _with_dict_arguments(message):
    calls = [
        call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def test_what_a_template_takes_whole_keeps_transformers_ids(name, tokenizers, seeds):
    ours, theirs, _ = tokenizers
    for seed in seeds:
        messages, tools = (writer := Writer(seed, lambda role: "a <b> [c] é")).conversation()
        if name == "moonshotai-Kimi-K2" and any("tool_calls" in each for each in messages):
            continue  # results get the ids that the template gives their calls
        if not re.search("[\"']developer[\"']", theirs.chat_template):
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            given = [_with_dict_arguments(message) for message in messages]
            text = theirs.apply_chat_template(given, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception:
            continue
        if all(word in text for word in writer.words) and "{'what'" not in text:
            ids = ours.encode(messages, tools=tools, template_args={"add_generation_prompt": True})
            assert ours.decode(ids) == text, seed
            assert ids == theirs.encode(text, add_special_tokens=False), seed
