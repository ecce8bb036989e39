"""Packed weights in mapped files."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from support import toys
from support.format_cases import IDS, case
from support.native import assert_same_bits

import tokenloom
from benchmarks import large
from tokenloom.backends.cpu import weight_files
from tokenloom.backends.cpu.backend import WORKING_BYTES
from tokenloom.backends.cpu.packing import PackedMatrix
from tokenloom.system import host


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENLOOM_WEIGHTS", "file")
    return tmp_path / "cache"


@pytest.fixture
def packed(monkeypatch):
    """The matrices that have been packed."""
    calls, pack = [], PackedMatrix.pack
    monkeypatch.setattr(PackedMatrix, "pack", lambda self, *more: calls.append(self) or pack(self, *more))
    return calls


def test_a_file_is_written_once_for_each_layout(toy, cache, packed):
    layouts = [{}, {"bits": 4}, {"bits": 4, "group_size": 64}, {"bits": 4, "precision": "exact"}]
    first = [tokenloom.load(toy("llama"), **options).logits(IDS) for options in layouts]
    packed.clear()
    for options, expected in zip(layouts, first, strict=True):
        assert_same_bits(tokenloom.load(toy("llama"), threads=1, context_length=99, **options).logits(IDS), expected)
    assert (packed, [path.suffix for path in cache.iterdir()]) == ([], [".packed"] * 4)


def test_a_changed_source_replaces_its_file(cache, tmp_path):
    copy = case("gptqmodel-4").copy(tmp_path)
    old = copy.load()
    before = old.logits(IDS)
    path = copy.folder / "model.safetensors"
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-5000] + bytes(5000))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = copy.load().logits(IDS)
    config = json.loads((copy.folder / "config.json").read_text())["quantization_config"]
    toys.edit_json(copy.folder / "config.json", quantization_config=config | {"checkpoint_format": "gptq_v2"})
    relabelled = copy.load().logits(IDS)
    assert (before != changed).any()
    assert (changed != relabelled).any()
    assert len(list(cache.iterdir())) == 1
    assert_same_bits(old.logits(IDS), before)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: b"[" * len(data),
        lambda data: data[:-9999] + bytes(9999),
    ],
)
def test_a_damaged_file_is_written_again(cache, damage):
    expected = case("awq").load().logits(IDS)
    (path,) = cache.iterdir()
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(damage(data))
    assert len(weight_files.list_files()) == 1
    assert_same_bits(case("awq").load().logits(IDS), expected)


def test_an_interrupted_load_leaves_nothing(cache, monkeypatch):
    def interrupt(*arguments):
        assert [path.suffix for path in cache.iterdir()] == [".packing"]
        raise KeyboardInterrupt

    monkeypatch.setattr(PackedMatrix, "pack", interrupt)
    with pytest.raises(KeyboardInterrupt):
        case("awq").load()
    assert not list(cache.iterdir())


def test_a_second_process_waits_for_the_first_and_takes_over_if_it_dies(cache, packed, monkeypatch):
    script = """
import os, sys, tokenloom
from tokenloom.backends.cpu.packing import PackedMatrix
pack = PackedMatrix.pack
def pause(*arguments):
    PackedMatrix.pack = pack
    pack(*arguments)
    if input("writing\\n") == "die":
        os._exit(1)
PackedMatrix.pack = pause
model = tokenloom.load(sys.argv[1])
sys.stdin.read()
"""
    expected, flock = case("awq").load().logits(IDS), fcntl.flock
    for order in ("finish", "die"):
        shutil.rmtree(cache)
        packed.clear()
        command = [sys.executable, "-c", script, case("awq").folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
            assert first.stdout.readline() == "writing\n"
            release = threading.Timer(0.1, lambda order=order: print(order, file=first.stdin, flush=True))

            def lock(*arguments, release=release):
                if release.ident is None:
                    release.start()
                flock(*arguments)

            monkeypatch.setattr(fcntl, "flock", lock)
            assert_same_bits(case("awq").load().logits(IDS), expected)
        assert (bool(packed), [path.suffix for path in cache.iterdir()]) == (order == "die", [".packed"])


def test_a_folder_that_cannot_hold_it(cache, monkeypatch):
    cache.write_text("a file")
    with pytest.raises(tokenloom.OutOfMemoryError, match="set TOKENLOOM_CACHE"):
        case("awq").load()
    cache.unlink()
    usage = shutil.disk_usage(cache.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(tokenloom.OutOfMemoryError, match="of disk is free"):
        case("awq").load()
    assert not list(cache.iterdir())


def test_the_choice_between_file_and_memory(cache, monkeypatch):
    monkeypatch.delenv("TOKENLOOM_WEIGHTS")
    size = case("awq").load().info.weight_bytes
    assert not cache.exists()
    monkeypatch.setattr(host, "available_memory", lambda: WORKING_BYTES + size // 2)
    with pytest.warns(UserWarning, match="read from a file"):
        case("awq").load()
    assert len(list(cache.iterdir())) == 1
    monkeypatch.setenv("TOKENLOOM_WEIGHTS", "memory")
    with pytest.raises(tokenloom.OutOfMemoryError, match="This model needs"):
        case("awq").load()
    monkeypatch.setenv("TOKENLOOM_WEIGHTS", "disk")
    with pytest.raises(tokenloom.ArgumentError, match="TOKENLOOM_WEIGHTS must be"):
        case("awq").load()


def test_the_command_lists_and_clears_them(cache):
    def run(*flags):
        return json.loads(subprocess.check_output([sys.executable, "-m", "tokenloom", "cache", "--json", *flags]))

    model = case("awq").load()
    expected = model.logits(IDS)
    (cache / "notes.txt").touch()
    assert [file["source"] for file in run()["files"]] == [str(case("awq").folder / "model.safetensors")]
    run("--clear")
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]
    assert_same_bits(model.logits(IDS), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not count mappings towards RLIMIT_DATA")
def test_a_model_twice_the_size_of_a_memory_limit(cache, tmp_path, monkeypatch):
    limit, folder = 250_000_000, tmp_path / "large"
    large.write_random_gptq(folder, large.Shape(2048, 5632, 22, 32, 4, 4096))
    monkeypatch.delenv("TOKENLOOM_WEIGHTS")
    options = {"max_tokens": 4, "seed": 0, "temperature": 1, "ignore_eos": True, "logprobs": 0}
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({limit}, {limit}))
import tokenloom
print([(t.id, t.logprob) for t in tokenloom.load({str(folder)!r}, threads=2).generate([5, 6], **{options}).tokens])
"""
    try:
        with tokenloom.load(folder) as model:
            assert model.info.weight_bytes > 2 * limit
            expected = [(token.id, token.logprob) for token in model.generate([5, 6], **options).tokens]
        limited = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert limited.stdout == f"{expected}\n", limited.stderr
        assert "read from a file" in limited.stderr
    finally:
        shutil.rmtree(tmp_path)
