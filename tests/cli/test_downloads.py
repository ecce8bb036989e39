"""`tokenloom pull`, `list` and `remove`, as downloads.md shows them."""

import json
import shlex
import shutil
import sys

import pexpect
import pytest
from support import manual, toys
from support.adapters import write_adapter
from support.format_cases import source
from support.gguf_files import write_gguf
from support.hub import stand_in

OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def hub(copy_of, tmp_path):
    with stand_in(copy_of("llama3"), tmp_path) as server:
        server.cached = tmp_path / "home/hub/models--owner--toy"
        yield server


def emptied(hub):
    shutil.rmtree(hub.folder)
    hub.folder.mkdir()
    hub.unwanted = {}
    return hub.folder


def listed(hub):
    return {each["name"]: each for each in json.loads(hub.command("list", "--json").stdout)["models"]}


def test_the_manuals_commands_pull_list_and_remove_a_model(hub):
    (block,) = manual.blocks("downloads.md")
    lines = block.code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "owner/toy").splitlines()
    pull, show, remove = (shlex.split(line, comments=True)[1:] for line in lines)
    assert "No models in" in hub.command(*show).stdout
    assert hub.command(*pull).returncode == 0
    assert hub.downloads() == {path.name for path in hub.folder.iterdir()}
    assert hub.run("print(tokenloom.load('owner/toy').info.family)", **OFFLINE).stdout == "llama\n"
    assert "safetensors  owner/toy\n" in hub.command(*show).stdout
    assert listed(hub)["owner/toy"]["bytes"] == sum(path.stat().st_size for path in hub.folder.iterdir())

    unasked = hub.command(*remove)
    assert (unasked.returncode, "config.json" in unasked.stderr, "Give --yes" in unasked.stderr) == (2, True, True)
    for answer, stays in ("", True), ("y", False):
        with pexpect.spawn(sys.executable, ["-m", "tokenloom", *remove], env=hub.environment) as terminal:
            terminal.expect("Delete .*B.*y/N")
            terminal.sendline(answer)
            terminal.expect(pexpect.EOF)
        assert hub.cached.exists() == stays


def test_pulling_updates_and_says_when_it_cannot(hub):
    hub.command("pull", "owner/toy")
    toys.edit_json(hub.folder / "config.json", max_position_embeddings=600)
    hub.commit = "d" * 40
    offline = hub.command("pull", "owner/toy", **OFFLINE)
    assert (offline.returncode, "could not be asked" in offline.stderr) == (2, True)
    assert json.loads(hub.command("pull", "owner/toy", "--json").stdout)["commit"] == hub.commit
    assert hub.run("print(tokenloom.load('owner/toy').info.context_length)", **OFFLINE).stdout == "600\n"


def test_one_gguf_file_goes_with_its_packed_weights_and_the_rest_with_the_last(hub, tmp_path):
    folder, packed = emptied(hub), {"TOKENLOOM_CACHE": str(tmp_path / "packed"), "TOKENLOOM_WEIGHTS": "file"}
    for kind in ("F16", "BF16"):
        write_gguf(source("llama"), folder / f"toy-{kind}.gguf", [kind])
        assert hub.command("pull", f"owner/toy:{kind}").returncode == 0
    assert hub.run("[tokenloom.load(f'owner/toy:{each}') for each in ('F16', 'BF16')]", **packed).returncode == 0
    assert list(listed(hub)) == ["owner/toy:toy-BF16.gguf", "owner/toy:toy-F16.gguf"]
    assert "no GGUF file for 'Q8_0'" in hub.command("remove", "owner/toy:Q8_0", "--yes").stderr

    assert hub.command("remove", "owner/toy:F16", "--yes", **packed).returncode == 0
    (name,) = listed(hub)
    assert len(list((hub.cached / "blobs").iterdir())) == len(list((tmp_path / "packed").iterdir())) == 1
    assert hub.run(f"tokenloom.load({name!r})", **OFFLINE).returncode == 0
    assert hub.command("remove", name, "--yes").returncode == 0
    assert not hub.cached.exists()


def test_an_adapter_is_pulled(hub, toy):
    write_adapter(toys.oracle(toy("llama")), emptied(hub))
    assert hub.command("pull", "owner/toy").returncode == 0
    assert listed(hub)["owner/toy"]["format"] == "adapter"
    assert hub.run(f"tokenloom.load({str(toy('llama'))!r}, adapter='owner/toy')", **OFFLINE).returncode == 0


def test_unfinished_and_damaged_downloads_are_listed_and_removed(hub):
    hub.command("pull", "owner/toy")
    whole = listed(hub)["owner/toy"]["bytes"]
    (hub.cached / "blobs/a.incomplete").write_bytes(bytes(1000))
    assert listed(hub)["owner/toy"]["bytes"] == whole + 1000
    assert "unfinished downloads" in hub.command("remove", "owner/toy").stderr
    next(hub.cached.glob("snapshots/*/config.json")).resolve().unlink()
    assert listed(hub)["owner/toy"]["format"] == "damaged"
    assert (hub.command("remove", "owner/toy", "--yes").returncode, hub.cached.exists()) == (0, False)


def test_only_what_is_in_the_cache_is_removed(hub):
    for name, problem in {
        "llama3": "is not in",
        str(hub.folder): "is not a hub id",
        "../..": "is not a hub id",
        "ollama:toy": "Use the ollama command",
    }.items():
        result = hub.command("remove", name, "--yes")
        assert (result.returncode, problem in result.stderr) == (2, True)
    assert (hub.folder / "config.json").exists()
