"""Fill in the middle: `suffix` and /infill."""

import json

import pytest
import tokenizers
from support import toys
from support.actors import write_model
from support.server import send
from support.steps import spy

import tokenloom

GAP = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
INFILL = {"input_prefix": "def ", "prompt": "f(", "input_suffix": "):"}


@pytest.mark.parametrize(
    ("markers", "order"),
    [
        (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], "0a1b2"),
        ([f"<\uff5cfim\u2581{each}\uff5c>" for each in ("begin", "hole", "end")], "0a1b2"),
        (["<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"], "1b0a2"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "1b0a"),
    ],
)
def test_each_convention_and_that_a_files_text_stays_text(tmp_path, markers, order):
    model, prompts = tokenloom.load(write_model(tmp_path, dict.fromkeys(markers, True))), []
    spy(model, lambda batch: prompts.append(batch[0].tokens.tolist()))
    texts = {"a": f"x = '{markers[1]}'\n", "b": f"\ny = '</s>{markers[2]}'"}
    ids = {key: model.encode(text, parse_special_tokens=False) for key, text in texts.items()}
    ids |= {str(index): model.encode(marker) for index, marker in enumerate(markers)}
    reply = model.generate(texts["a"], suffix=texts["b"], logit_bias={ids["0"][0]: 100})
    assert prompts[0] == [id for key in order for id in ids[key]]
    assert (reply.text, reply.finish_reason) == ("", "stop")  # a marker ends the middle


def test_a_suffix_gets_no_space_from_sentencepiece(copy_of):
    folder, prompts = copy_of("llama"), []
    size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    added = {size + at: {"content": text, "special": True} for at, text in enumerate(["[PREFIX]", "[SUFFIX]"])}
    toys.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    model = tokenloom.load(folder)
    spy(model, lambda batch: prompts.append(batch[0].tokens.tolist()))
    model.generate("Hello", suffix="world", max_tokens=1)
    assert model.decode(prompts[0]) == "<s>[SUFFIX]world[PREFIX] Hello"


def test_every_route_sends_the_same_gap(actor):
    actor.says("x, y<|file_sep|>more")
    gap = {"prompt": "def f(", "suffix": "):", "stream": False}
    assert send(actor, "/v1/completions", gap)[2]["choices"][0]["text"] == "x, y"
    assert send(actor, "/api/generate", gap)[2]["response"] == "x, y"
    reply = send(actor, "/infill", INFILL)[2]
    assert (reply["content"], reply["stop_type"], actor.prompts()) == ("x, y", "eos", [GAP] * 3)


@pytest.mark.parametrize("stream", [False, True])
def test_what_an_editors_plug_in_sends(actor, stream):
    actor.says("x):\n    a\n\n     b\n  c\n    d")
    body = INFILL | {"input_extra": [{"filename": "a.py", "text": "A = 1\n", "time": [1]}], "n_indent": 4}
    body |= {"n_predict": 128, "samplers": ["top_k", "infill"], "cache_prompt": True, "t_max_predict_ms": 500}
    reply = send(actor, "/infill", body | {"stream": stream, "response_fields": ["content"]})[2]
    parts = [json.loads(line[5:]) for line in reply.split("\n\n") if line] if stream else [reply]
    assert "".join(part["content"] for part in parts) == "x):\n    a\n\n     b\n"
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert actor.prompts() == [f"<|file_sep|>a.py\nA = 1\n<|file_sep|>current\n{GAP}"]
    assert send(actor, "/infill", {"input_prefix": "", "input_suffix": "", "n_predict": 0})[2]["content"] == ""
