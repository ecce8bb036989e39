"""Models named as ollama:NAME."""

import json
import os
import shutil

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import commands, server, toys
from support.format_cases import case, source
from support.gguf_files import write_gguf
from support.ollama import MEDIA_TYPE, real_ollama, write_model

import tokenloom
from tokenloom import ArgumentError, CheckpointError
from tokenloom.batch.identity import model_digests
from tokenloom.chat.format import chat_format
from tokenloom.chat.replies.conventions.detection import convention_of
from tokenloom.chat.replies.conventions.harmony import Harmony
from tokenloom.checkpoint.ollama import store as ollama_store
from tokenloom.loading.sources import is_local, resolve

GO = "{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ end }}<assistant>"
HI = [{"role": "user", "content": "Hi"}]
STORED = [{"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"}]
TOOLS = [{"type": "function", "function": {"name": "weave", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def weights():
    return case("gguf-nine-heads").folder / "toy.gguf"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    return tmp_path / "models"


def prompt_of(messages, name="ollama:toy", **options):
    with tokenloom.load(name, threads=1, **options) as model:
        return model.decode(model.encode(messages), skip_special_tokens=False)


def test_names(store, weights, monkeypatch, tmp_path):
    names = {
        "registry.ollama.ai/library/toy/latest": ["toy", "TOY:latest", "library/toy", "//toy"],
        "registry.ollama.ai/library/toy/1.5b": ["toy:1.5b", "registry.ollama.ai/library/toy:1.5B"],
        "registry.ollama.ai/me/toy/latest": ["me/toy"],
        "hf.co/Owner/Toy-GGUF/Q8_0": ["hf.co/owner/Toy-GGUF:q8_0", "https://hf.co/Owner/Toy-GGUF:Q8_0"],
        "localhost:5000/me/toy/latest": ["localhost:5000/me/toy"],
    }
    (tmp_path / "ollama").mkdir()  # which ollama:toy could be a choice of file in
    monkeypatch.chdir(tmp_path)
    for place, spellings in names.items():
        write_model(store, place, model=weights, template=f"{place} {{{{ .Prompt }}}}")
        for name in spellings:
            tokenizer = tokenloom.load_tokenizer(f"ollama:{name}")
            assert (tokenizer.decode(tokenizer.encode(HI)), is_local(f"ollama:{name}")) == (f"{place} Hi", False)
    listed = r"It has hf\.co/Owner/Toy-GGUF:Q8_0, localhost:5000/me/toy:latest, me/toy:latest, toy:1\.5b, toy:latest\. "
    for name in ("other", "toy:", "", "../library/toy", "toy:../toy/latest", "a/b/c/d"):
        with pytest.raises(CheckpointError, match=f"is not among Ollama's models in {store}. {listed}"):
            tokenloom.load(f"ollama:{name}")
    with pytest.raises(ArgumentError, match="revision is for models on the hub"):
        tokenloom.load("ollama:toy", revision="main")


def test_the_users_folder_comes_before_the_services(weights, monkeypatch, tmp_path):
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama_store, "SERVICE_FOLDER", service := tmp_path / "service")
    monkeypatch.setattr(ollama_store.sys, "platform", "linux")
    with pytest.raises(CheckpointError, match=rf"\.ollama/models or {service}\. It has no models there"):
        ollama_store.find_manifest("toy")
    for folder in (service, tmp_path / ".ollama/models"):
        manifest = write_model(folder, model=weights)
        assert ollama_store.find_manifest("toy") == manifest


def test_the_weights_run_where_they_lie(store, weights):
    write_model(store, model=weights, license="MIT", projector=b"GGUF", draft=b"GGUF", template="{{ .Prompt }}")
    before, ids = sorted(store.rglob("*")), toys.random_ids(5)
    with tokenloom.load("ollama:toy", draft_model="ollama:toy") as model, tokenloom.load(weights) as plain:
        np.testing.assert_array_equal(model.logits(ids), plain.logits(ids))
        assert (model.info.has_chat_template, sorted(store.rglob("*"))) == (False, before)


def test_parameters_are_defaults(store, weights):
    options = {"temperature": 0.5, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    stored = options | {"top_k": 7, "repeat_penalty": 1.5, "num_predict": 12, "num_ctx": 4, "mirostat": 2}
    with tokenloom.load(weights) as plain:
        text = plain.generate("Hello", seed=1, top_k=7, repetition_penalty=1.5, max_tokens=12, **options).text
        greedy = plain.generate("Hello", temperature=0, max_tokens=12).text
    stop = next(character for character in text[3:] if character.isalpha() and character not in text[:3])
    write_model(store, model=weights, params=stored | {"stop": [stop]})
    with tokenloom.load("ollama:toy") as model:
        assert model.generate("Hello", seed=1).text == text.partition(stop)[0]
        assert model.generate("Hello", seed=1, stop=[]).text == text
    write_model(store, model=weights, params=stored | {"repeat_last_n": 0, "temperature": -1, "num_predict": -2})
    assert tokenloom.load("ollama:toy").generate("Hello", max_tokens=12).text == greedy


@pytest.mark.parametrize("stored", [{"seed": 42}, {"repeat_last_n": 64, "repeat_penalty": 1.1}])
def test_a_parameter_that_applies_differently_is_named(store, weights, stored):
    write_model(store, model=weights, params=stored)
    with pytest.warns(UserWarning, match=f"ollama:toy sets .*{next(iter(stored))}"):
        tokenloom.load("ollama:toy")


def test_the_system_message_and_the_stored_messages(store, weights):
    write_model(store, model=weights, template=GO, system="Be brief", messages=STORED)
    rest = "<user>One<assistant>Two<user>Hi<assistant>"
    assert prompt_of(HI) == f"<system>Be brief{rest}"
    assert prompt_of([{"role": "system", "content": "Be long"}, *HI]) == f"<system>Be long{rest}"
    assert prompt_of([*HI, {"role": "assistant", "content": "Oh"}]) == f"<system>Be brief{rest}Oh"
    assert prompt_of(HI, chat_template="{{ messages|map(attribute='content')|join }}") == "Be briefOneTwoHi"
    assert prompt_of("Hi") == "Hi"


def test_which_template_is_used(store, tmp_path):
    def prompts(jinja, config=(), **layers):
        (path,) = write_gguf(
            source("bloom"), tmp_path / "toy.gguf", edit=lambda writer: writer.add_chat_template(jinja)
        )
        write_model(store, config=config, model=path, **layers)
        tokenizer = tokenloom.load_tokenizer("ollama:toy")
        return [tokenizer.decode(tokenizer.encode(HI, tools=tools))[:1] for tools in (None, TOOLS)]

    plain = "J{{ messages|map(attribute='content')|join }}"
    assert prompts(plain, template=GO) == ["<", "<"]
    assert prompts(plain + "{{ tools }}", template=GO) == ["<", "J"]
    assert prompts(plain + "</think>", template=GO) == ["J", "J"]
    assert prompts(plain, template="{{ .Prompt }}") == ["J", "J"]
    assert prompts(plain, {"renderer": "qwen3.5"}, template=GO) == ["J", "J"]


@pytest.mark.parametrize(
    ("config", "template", "cause"),
    [({"renderer": "novel"}, "{{ .Prompt }}", r"own \('novel'\)"), ({}, "{{ .Novel }}", r"field \.Novel")],
)
def test_a_chat_whose_prompt_cannot_be_written_is_refused(store, weights, capsys, config, template, cause):
    write_model(store, config=config, model=weights, template=template)
    with pytest.raises(ArgumentError, match=f"{cause}.* as chat_template"):
        prompt_of(HI)
    assert (prompt_of("Hi"), prompt_of(HI, chat_template="{{ messages[0].content }}")) == ("Hi", "Hi")
    assert commands.run_command(["generate", "ollama:toy", "Hi"])
    assert "--chat-template" in capsys.readouterr().err


def test_gemma_4_chats_without_tools(store, weights):
    write_model(store, config={"renderer": "gemma4"}, model=weights)
    assert prompt_of(HI).endswith("<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>")
    with pytest.raises(ArgumentError, match=r"own \('gemma4'\)"):
        tokenloom.load("ollama:toy").generate(HI, tools=TOOLS)


def test_tools_in_the_order_of_ollamas_gpt_oss(store, weights):
    template = (
        "{{ .Tools }}{{ range .Messages }}<|start|>{{ .Role }}{{ range .ToolCalls }}<|channel|>commentary to=functions."
        "{{ .Function.Name }} <|constrain|>json<|message|>{{ .Function.Arguments }}<|call|>{{ else }}<|message|>"
        "{{ .Content }}<|end|>{{ end }}{{ end }}<|start|>assistant"
    )
    write_model(store, model=weights, template=template)
    codec = resolve("ollama:toy").read_codec()
    assert isinstance(convention_of(chat_format(codec, with_tools=True).dialect), Harmony)


def test_the_commands_and_the_server(store, weights, tmp_path, request):
    write_model(store, model=weights, template=GO, system="Be brief", params={"temperature": 0, "num_predict": 4})
    expected = tokenloom.load("ollama:toy").generate(HI).text
    (tmp_path / "in.txt").write_text("Hi")
    files = [tmp_path / "in.txt", "-o", tmp_path / "out.jsonl"]
    assert not commands.run_command(["batch", "ollama:toy", *files, "--draft-model", "ollama:toy", "--threads", "1"])
    assert json.loads((tmp_path / "out.jsonl").read_text())["text"] == expected
    if request.config.getoption("full"):
        with server.serving("ollama:toy") as url:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            reply = client.chat.completions.create(model="ollama:toy", messages=HI)
            assert (reply.model, reply.choices[0].message.content) == ("ollama:toy", expected)


def test_a_batch_job_depends_on_all_that_shapes_a_reply(store, weights):
    layers = {"template": GO, "system": "Be brief", "messages": STORED, "params": {"top_k": 1}, "license": "MIT"}
    changes = {"template": GO + " ", "system": "Be long", "messages": STORED[:1], "params": {}, "license": "BSD"}
    write_model(store, model=weights, **layers)
    before = model_digests("ollama:toy", {})
    for kind, other in changes.items():
        write_model(store, model=weights, **layers | {kind: other})
        assert (model_digests("ollama:toy", {}) == before) == (kind == "license")


@pytest.mark.parametrize(
    ("config", "layers", "message"),
    [
        ({"remote_host": "https://example.org"}, {}, "runs on a remote server"),
        ({"model_format": "safetensors"}, {"tensor": b""}, "is not stored as GGUF"),
        ({"renderer": 5}, {}, "renderer is 5"),
        ({}, {"adapter": b"GGUF"}, "has an adapter in GGUF"),
        ({}, {"novel": b""}, "does not know, 'novel'"),
        ({}, {"model": b"tjgg"}, "are missing or are not GGUF"),
        ({}, {"params": {"typical_p": 0.5}}, r"typical_p is 0\.5"),
        ({}, {"params": {"temperature": "hot"}}, "temperature"),
        ({}, {"params": "[" * 100_000}, "sha256-"),
        ({}, {"system": b"\xff"}, "not UTF-8"),
        ({}, {"system": bytes(2**22 + 1)}, "over the limit"),
        ({}, {"messages": [HI[0] | {"images": ["AAAA"]}]}, "only a role and a text"),
        ({}, {"messages": '[{"role": "user", "content": "\\ud800"}]'}, "sha256-"),
    ],
)
def test_models_that_are_refused(store, weights, config, layers, message):
    write_model(store, config=config, **{"model": weights} | layers)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load("ollama:toy")


def test_a_digest_is_never_a_path(store, weights):
    manifest = write_model(store, model=weights)
    shutil.copy(weights, store / "outside")
    for digest in ("../outside", str(store / "outside"), f"sha256:{'0' * 64}/../../outside", None):
        manifest.write_text(json.dumps({"layers": [{"mediaType": MEDIA_TYPE + "model", "digest": digest}]}))
        with pytest.raises(CheckpointError, match="must be sha256: and 64 hexadecimal digits"):
            tokenloom.load("ollama:toy")


def test_a_blob_that_is_no_regular_file_is_not_opened(store, weights):
    write_model(store, model=weights, system="Be brief")
    (blob,) = (path for path in store.glob("blobs/*") if path.stat().st_size == len("Be brief"))
    blob.unlink()
    os.mkfifo(blob)
    with pytest.raises(CheckpointError, match="not a regular file"):
        tokenloom.load("ollama:toy")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "digest"]), inner),
    max_leaves=3,
)


def with_another_value(data, seed, value):
    """Replaces one value, at any depth, in a JSON text."""
    root = [json.loads(data)]
    holders = [root]
    for holder in holders:
        holders += [
            each for each in (holder.values() if isinstance(holder, dict) else holder) if type(each) in (list, dict)
        ]
    places = [(each, key) for each in holders for key in (each if isinstance(each, dict) else range(len(each)))]
    holder, key = places[seed % len(places)]
    holder[key] = value
    return json.dumps(root[0]).encode()


@pytest.mark.filterwarnings("ignore")
def test_damaged_manifests_and_settings(store, weights):
    params = {"stop": ["a"], "temperature": 1, "top_k": 2, "num_predict": 3, "repeat_last_n": 4, "seed": 5}
    manifest = write_model(store, config={"renderer": ""}, model=weights, params=params, messages=STORED)
    files = [manifest, manifest, *sorted(path for path in store.glob("blobs/*") if path.stat().st_size < 1000)]
    refusals = []

    @settings(max_examples=60)
    @given(path=st.sampled_from(files), seed=st.integers(0, 2**31), edit=JSON | st.binary(max_size=2))
    def check(path, seed, edit):
        whole, seed = path.read_bytes(), seed * 2654435761 >> 8
        at = seed % len(whole)
        is_bytes = isinstance(edit, bytes)
        path.write_bytes(whole[:at] + edit + whole[at + 1 :] if is_bytes else with_another_value(whole, seed, edit))
        try:
            tokenloom.load("ollama:toy", threads=1).close()
        except CheckpointError as error:
            refusals.append(error)
        finally:
            path.write_bytes(whole)

    check()
    assert len(refusals) > 10


def test_a_model_that_ollama_created(request, weights, tmp_path, monkeypatch):
    lines = f'TEMPLATE "{GO}"\nSYSTEM Be brief\nMESSAGE user One\nMESSAGE assistant Two\nLICENSE MIT\n'
    with real_ollama(request.config, tmp_path) as ollama:
        ollama.create("hf.co/me/toy:v1", weights, lines + "PARAMETER num_predict 3\nPARAMETER num_ctx 512")
        expected = ollama.prompt("hf.co/me/toy:v1", HI)
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    assert prompt_of(HI, "ollama:hf.co/me/toy:v1") == expected
    assert len(tokenloom.load("ollama:hf.co/me/toy:v1").generate(HI, ignore_eos=True).token_ids) == 3


def test_text_stays_in_the_turn_of_its_calls(store, weights):
    """Ollama's templates write a message's text or else its calls."""
    calls = "{{ range .ToolCalls }}<call>{{ .Function.Name }}{{ .Function.Arguments }}{{ end }}"
    either = "{{ if .Content }}{{ .Content }}{{ else }}" + calls + "{{ end }}"
    write_model(store, model=weights, template="{{ .Tools }}" + GO.replace("{{ .Content }}", either))
    call = {"id": "1", "function": {"name": "weave", "arguments": {}}}
    asking = {"role": "assistant", "content": "Wait.", "tool_calls": [call]}
    tokenizer = tokenloom.load_tokenizer("ollama:toy")
    prompt = tokenizer.decode(tokenizer.encode([*HI, asking, {"role": "tool", "content": "3"}], tools=TOOLS))
    assert prompt.endswith("<user>Hi<assistant>Wait.\n<call>weave{}<tool>3<assistant>")
