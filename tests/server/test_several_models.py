"""Several models on one port: their names, and when they are loaded and unloaded."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
from support import format_cases, gguf_files, toys
from support.adapters import write_adapter
from support.commands import run_command
from support.server import metric, send, serving

import tokenloom
from tokenloom.api.errors import ApiError
from tokenloom.loading.options import LoadOptions
from tokenloom.server import models as served_models
from tokenloom.server.config import ServerConfig
from tokenloom.server.models import ServedModels
from tokenloom.server.naming import name_models

PATH = "/v1/completions"
ASK = {"prompt": [1, *toys.random_ids(40)], "max_tokens": 12, "seed": 3, "logprobs": 0}


def answer(url, name, headers=None, **more):
    status, _, body = send(url, PATH, ASK | {"model": name} | more, headers)
    assert status == 200, body
    return body["choices"][0]["logprobs"]["token_logprobs"]


def solo(source, **options):
    with tokenloom.load(source, threads=1, **options) as model:
        return [token.logprob for token in model.generate(**ASK).tokens]


def loaded(url):
    return {each["id"]: each["loaded"] for each in send(url, "/v1/models")[2]["data"]}


@pytest.fixture(scope="module")
def shelf(toy, tmp_path_factory):
    """A folder of models, laid out in the ways that people and LM Studio do."""
    folder = tmp_path_factory.mktemp("shelf")
    shutil.copytree(toy("gpt2"), folder / "gpt2")
    (folder / "org/Toy-GGUF").mkdir(parents=True)
    (folder / "linked").symlink_to(toy("llama"))
    gguf_files.write_gguf(format_cases.source("llama"), folder / "plain.gguf", ["F16"])
    gguf_files.write_gguf(format_cases.source("llama"), folder / "org/Toy-GGUF/toy-F32.gguf", tensors_per_part=8)
    shutil.copy(folder / "plain.gguf", folder / "org/Toy-GGUF/mmproj-F16.gguf")
    (folder / "broken.gguf").write_bytes((folder / "plain.gguf").read_bytes()[:2000])
    (folder / "notes.txt").write_text("not a model")
    return folder


def test_a_folders_models_are_chosen_by_name_and_loaded_on_demand(shelf, toy):
    with serving(shelf) as url:
        names = ["plain.gguf", "gpt2", "linked", "org/Toy-GGUF/toy-F32.gguf"]
        assert loaded(url) == dict.fromkeys(names, False)
        assert answer(url, "gpt2") == solo(toy("gpt2"))
        assert loaded(url) == {name: name == "gpt2" for name in names}

        status, _, body = send(url, PATH, ASK | {"model": "broken.gguf"})
        assert (status, "'broken.gguf' could not be loaded" in body["error"]["message"]) == (500, True)
        assert "broken.gguf cannot be served" in url.log()

        expected = {"linked": solo(toy("llama")), "PLAIN:latest": solo(shelf / "plain.gguf"), "gpt2": solo(toy("gpt2"))}
        with ThreadPoolExecutor(9) as threads:
            assert list(threads.map(lambda name: answer(url, name), [*expected] * 3)) == [*expected.values()] * 3
        assert metric(url, "models_loaded") == 3

        shutil.copy(shelf / "plain.gguf", late := shelf / "late.gguf")
        for name in (late.name, str(late), str(toy("llama")), "../gpt2", "openai-community/gpt2", "ollama:x", "org"):
            status, _, body = send(url, PATH, ASK | {"model": name})
            assert (status, body["error"]["code"]) == (404, "model_not_found")
        late.unlink()
        status, _, body = send(url, PATH, ASK)
        assert (status, body["error"]["param"]) == (400, "model")
        assert "'linked'" in body["error"]["message"]


def test_what_counts_as_one_model(shelf, toy, tmp_path):
    assert list(name_models([str(toy("llama"))], (), {})) == [toy("llama").name]
    assert list(name_models([str(shelf / "org/Toy-GGUF"), "a/b:Q8_0"], (), {})) == ["Toy-GGUF", "a/b:Q8_0"]
    for name in ("a-Q4_0.gguf", "a-Q8_0.gguf"):
        shutil.copy(shelf / "plain.gguf", tmp_path / name)
    shutil.copy(toy("llama") / "config.json", tmp_path)  # as many GGUF repositories have
    assert list(name_models([str(tmp_path)], (), {})) == ["a-Q4_0.gguf", "a-Q8_0.gguf"]
    first, second = name_models(["a/b", "c/d"], ("x", "y"), {"revision": "v2", "bits": 8}).values()
    assert [(each.source, each.revision, each.bits) for each in (first, second)] == [("a/b", "v2", 8), ("c/d", None, 8)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a/b A/B", "Two models would be called A/B"),
        ("a/b c/d --served-name x", "once for each"),
        ("a/b --adapter a/b=c/d", "Two models would be called"),
        ("a/b --adapter x=c/d --adapter x=e/f", "to two adapters"),
        ("a/b --adapter c/d --adapter e/f", "NAME=FOLDER"),
        ("{shelf} --revision main", "--revision is for one model"),
        ("./nowhere ./neither --port 0", "./nowhere does not exist"),
    ],
)
def test_mistakes_in_naming_models(shelf, capfd, arguments, message):
    assert run_command(["serve", *arguments.format(shelf=shelf).split()]) in (1, 2)
    assert message in capfd.readouterr().err


def test_adapters_are_chosen_by_name(toy, tmp_path):
    for seed, name in enumerate("ab"):
        write_adapter(toys.oracle(toy("llama")), tmp_path / name, seed=seed)
    adapters = {name: tmp_path / name for name in "ab"}
    with tokenloom.load(toy("llama"), threads=1, adapters=adapters) as model:
        replies = {name: model.generate(**ASK, adapter_name=name) for name in ("a", "b", None)}
    expected = {name: [token.logprob for token in reply.tokens] for name, reply in replies.items()}
    assert len({*map(tuple, expected.values())}) == 3
    with serving(toy("llama"), *(f"--adapter={name}={path}" for name, path in adapters.items())) as url:
        assert list(loaded(url)) == [toy("llama").name, "a", "b"]
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(lambda name: answer(url, name), [*expected] * 2)) == [*expected.values()] * 2
        assert answer(url, None, adapter_name="b") == expected["b"]
        assert send(url, PATH, ASK | {"model": "c"})[0] == 404  # a mistyped adapter is not the base model


def test_keys_do_not_share_prefixes(toy):
    def cached(headers):
        return send(url, PATH, ASK, headers)[2]["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving(toy("llama"), env={"TOKENLOOM_API_KEY": "one two"}) as url:
        keys = [{"Authorization": "Bearer one"}, {"x-api-key": "two"}, {"x-api-key": "one"}, {"x-api-key": "two"}]
        assert list(map(cached, keys)) == [0, 0, 40, 40]
        assert send(url, PATH, ASK, {"x-api-key": "one two"})[0] == 401


@pytest.fixture
def two_fit(toy):
    """Three models, of which two fit --max-memory."""
    with tokenloom.load(toy("llama"), threads=1, cache_bytes=2**27) as model:
        one = model.info.weight_bytes + model.info.cache_bytes
    budget = {"cpu": 3 * one - 1}  # what two leave is room enough for activations
    named = {name: LoadOptions(toy("llama"), threads=1, cache_bytes=2**27, max_memory=budget) for name in "abc"}
    with closing(ServedModels(named, ServerConfig())) as models:
        models.start()
        yield models


def in_memory(models):
    return "".join(card.name for card in models.cards() if card.loaded)


async def use(models, name, until=None):
    async with models.serving(name, None) as served:
        await until.wait() if until else None
        return served.model.generate([1], max_tokens=1)


async def settled(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_the_least_recently_used_makes_room_and_a_busy_one_finishes_first(two_fit):
    async def run():
        for name, left in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            await use(two_fit, name)
            assert in_memory(two_fit) == left

        ends = {name: asyncio.Event() for name in "bc"}
        busy = [asyncio.create_task(use(two_fit, name, end)) for name, end in ends.items()]
        waiting = asyncio.create_task(use(two_fit, "a"))
        await settled(lambda: any(slot.leaving for slot in two_fit._slots))
        late = asyncio.create_task(use(two_fit, "c"))  # or a stream of such requests would keep "a" out for ever
        await asyncio.sleep(0.05)
        assert (in_memory(two_fit), waiting.done(), late.done()) == ("bc", False, False)
        ends["b"].set()  # whichever ends first makes room
        await asyncio.gather(busy[0], waiting, late)
        assert in_memory(two_fit) == "ac"
        ends["c"].set()
        await busy[1]

    asyncio.run(asyncio.wait_for(run(), 120))


def test_a_model_that_can_never_fit_neither_holds_up_nor_unloads_the_others(two_fit):
    two_fit._slots[2].options = replace(two_fit._slots[2].options, cache_bytes=2**29)

    async def run():
        await use(two_fit, "a")
        busy = asyncio.create_task(use(two_fit, "b", end := asyncio.Event()))
        await settled(lambda: in_memory(two_fit) == "ab")
        with pytest.raises(ApiError, match="could not be loaded") as caught:
            await use(two_fit, "c")
        assert (caught.value.status, in_memory(two_fit)) == (503, "ab")
        end.set()
        await busy

    asyncio.run(asyncio.wait_for(run(), 120))


@pytest.mark.filterwarnings("ignore:.*past this model's window")
def test_an_idle_model_does_not_shorten_the_texts_that_another_takes(toy):
    def longest_after(*names):
        options = LoadOptions(toy("llama"), threads=1, context_length=2**20, max_memory={"cpu": "200MB"})
        with closing(ServedModels(dict.fromkeys("ab", options), ServerConfig())) as models:
            models.start()

            async def run():
                for name in names:
                    await use(models, name)

            asyncio.run(run())
            return models.card("b").context_length

    assert 2**20 > longest_after("a", "b") == longest_after("b") > 8192


def test_a_hang_up_while_waiting_for_room_unloads_nothing(two_fit):
    async def run():
        end = asyncio.Event()
        busy = [asyncio.create_task(use(two_fit, name, end)) for name in "ab"]
        await settled(lambda: in_memory(two_fit) == "ab")
        waiting = asyncio.create_task(use(two_fit, "c"))
        await settled(lambda: any(slot.leaving for slot in two_fit._slots))
        waiting.cancel()
        await asyncio.gather(use(two_fit, "a"), use(two_fit, "b"))
        end.set()
        await asyncio.gather(*busy)
        assert in_memory(two_fit) == "ab"

    asyncio.run(asyncio.wait_for(run(), 120))


def test_idle_models_go_when_the_machine_runs_short(two_fit, monkeypatch):
    monkeypatch.setattr(served_models, "MEMORY_CHECK_SECONDS", 0.01)
    monkeypatch.setattr("tokenloom.system.host.is_short_of_memory", lambda: False)

    async def run():
        busy = asyncio.create_task(use(two_fit, "a", end := asyncio.Event()))
        await use(two_fit, "b")
        await settled(lambda: in_memory(two_fit) == "ab")
        await asyncio.sleep(0.1)
        assert in_memory(two_fit) == "ab"
        monkeypatch.setattr("tokenloom.system.host.is_short_of_memory", lambda: True)
        await settled(lambda: in_memory(two_fit) == "a")
        await asyncio.sleep(0.1)
        end.set()
        assert (await busy).token_ids

    asyncio.run(run())


def test_files_that_go_missing_fail_only_their_model_until_they_are_back(toy, copy_of):
    folder = copy_of("gpt2")
    named = {"a": LoadOptions(toy("llama"), threads=1), "b": LoadOptions(folder, threads=1)}

    async def run(models):
        await use(models, "a")
        away = folder.rename(folder.with_name("away"))
        with pytest.raises(ApiError, match="does not exist") as caught:
            await use(models, "b")
        assert (caught.value.status, in_memory(models)) == (500, "a")
        away.rename(folder)
        await use(models, "b")

    with closing(ServedModels(named, ServerConfig())) as models:
        models.start()
        asyncio.run(run(models))
        assert in_memory(models) == "ab"
