"""Prefixes on disk: a later process gets the same bits sooner, and any fault is only a miss."""

import os
import resource
import signal
import stat
import subprocess
import sys

import pytest
from support import manual, toys
from support.adapters import write_adapter
from support.checked_engine import KINDS, Generating, computed, engine_for, run, text
from support.server import eventually, send, serving

import tokenloom
from tokenloom import ArgumentError

PROMPT = toys.random_ids(300)
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 3, "seed": 1}
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<s>assistant\n"
every_kind = pytest.mark.parametrize("kind", ["paged", *KINDS])


def once(source, folder, prompt=PROMPT, options=OPTIONS, **loading):
    with tokenloom.load(source, disk_cache=folder, **loading) as model:
        return model.generate(prompt, **options)


def in_a_new_engine(kind, folder, *jobs, **changes):
    engine = engine_for(kind, disk=folder, **changes)
    steps = run(engine, *jobs)
    engine.close()
    return steps


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", ["llama", "gemma3", "mistral", "qwen3.5", "qwen4", "deepseek-v3"])
def test_a_later_model_resumes_with_the_same_bits(toy, tmp_path, name, backend_in_use):
    first, second = (once(toy(name), tmp_path) for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, 288)
    assert second.token_ids == first.token_ids
    assert [each.logprob for each in second.tokens] == pytest.approx([each.logprob for each in first.tokens], abs=0.02)
    if backend_in_use == "native":
        assert second.tokens == first.tokens == once(toy(name), None).tokens


def test_a_split_model_resumes(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "packed"))
    first, second = (once(toy("qwen3.5"), tmp_path / "kv", device_map={"0": "disk", "": "cpu"}) for _ in range(2))
    assert (second.tokens, second.usage.cached_tokens) == (first.tokens, 288)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_system_prompt_is_computed_once_for_any_question(toy, tmp_path, name):
    system = {"role": "system", "content": "Hello world, at some length. " * 12}
    one, other = ([system, {"role": "user", "content": each * 20}] for each in ("Why? ", "How so? "))
    once(toy(name), tmp_path, one, chat_template=TEMPLATE)
    resumed, fresh = (once(toy(name), folder, other, chat_template=TEMPLATE) for folder in (tmp_path, None))
    length = len(tokenloom.load(toy(name), chat_template=TEMPLATE).encode([system]))
    assert resumed.usage.cached_tokens > length - 32 > 64
    assert resumed.tokens == fresh.tokens


@every_kind
def test_texts_that_part_share_their_start_by_the_third_time(kind, tmp_path):
    jobs = [Generating(text(200) + text(100, seed), 3) for seed in (1, 2, 3)]
    for job in jobs:
        in_a_new_engine(kind, tmp_path, job)
    assert [job.cached_tokens for job in jobs] == [0, 0 if KINDS.get(kind, (0, 0))[1] else 192, 192]


@every_kind
def test_choices_read_a_prefix_once_while_other_replies_go_on(kind, tmp_path):
    in_a_new_engine(kind, tmp_path, Generating(text(800), 1))
    engine, other, loads = engine_for(kind, disk=tmp_path), Generating([7], 200), []
    engine.disk.pages_per_fetch = 5
    write = engine.backend.write_slot
    engine.backend.write_slot = lambda kind, *rest: loads.append((kind, other.length)) or write(kind, *rest)
    engine.submit([other])
    assert computed(run(engine, *[Generating(text(800), 1) for _ in range(3)])) < 100
    progress = [length for kind, length in loads if kind == "paged"]
    assert (len(progress), len(set(progress))) == (49, 10)


def test_choices_look_up_a_cached_prefix_once_and_a_read_may_end_at_the_last_token(tmp_path, monkeypatch):
    in_a_new_engine("paged", tmp_path, Generating(text(801), 1))
    engine, touches = engine_for("paged", disk=tmp_path), []
    engine.disk.pages_per_fetch = 25
    run(engine, first := Generating(text(801), 1))
    monkeypatch.setattr(os, "utime", lambda path, **more: touches.append(path))
    run(engine, *[Generating(text(801), 1) for _ in range(20)])
    assert (first.cached_tokens, len(touches)) == (800, 50)


def test_nothing_is_shared_with_another_model_setting_adapter_or_build(toy, copy_of, tmp_path, monkeypatch):
    source, folder = copy_of("llama"), tmp_path / "kv"
    for seed, name in enumerate("ab"):
        write_adapter(toys.oracle(source), tmp_path / name, seed=seed)
    named = {"adapters": {name: tmp_path / name for name in "ab"}}
    changes = [
        {},
        {"precision": "exact"},
        {"cache_bits": 8},
        {"bits": 8},
        {"bits": 4},
        {"adapter": tmp_path / "a"},
        named,
    ]
    for loading in changes:
        assert [once(source, folder, **loading).usage.cached_tokens for _ in range(2)] == [0, 288], loading
    for name in "ab":
        assert once(source, folder, options=OPTIONS | {"adapter_name": name}, **named).usage.cached_tokens == 0
    write_adapter(toys.oracle(source), tmp_path / "a", seed=5)
    assert once(source, folder, options=OPTIONS | {"adapter_name": "a"}, **named).usage.cached_tokens == 0

    weights = next(source.glob("*.safetensors"))
    before, data = weights.stat(), weights.read_bytes()
    weights.write_bytes(data[:-2] + b"\0\0")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert once(source, folder).usage.cached_tokens == 0
    monkeypatch.setattr("tokenloom.loading.disk_cache._build", lambda: b"another")
    assert once(source, folder).usage.cached_tokens == 0


def swap_two(paths):
    for one, other in zip(paths[::2], paths[1::2], strict=False):
        data = one.read_bytes()
        one.write_bytes(other.read_bytes())
        other.write_bytes(data)


def replaced_by(make):
    return lambda paths: [(path.rename(moved := path.with_suffix(".old")), make(path, moved)) for path in paths]


DAMAGE = {
    "a flipped bit": lambda paths: [
        p.write_bytes((data := p.read_bytes())[:-1] + bytes([data[-1] ^ 1])) for p in paths
    ],
    "cut short": lambda paths: [os.truncate(path, 40) for path in paths],
    "another entry": swap_two,
    "a link": replaced_by(lambda path, moved: path.symlink_to(moved)),
    "a pipe": replaced_by(lambda path, moved: os.mkfifo(path)),
}


@every_kind
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_mended(kind, tmp_path, damage):
    first, second, third = (Generating(text(200), 3) for _ in range(3))
    in_a_new_engine(kind, tmp_path, first)
    DAMAGE[damage](sorted(tmp_path.iterdir(), key=os.path.getmtime, reverse=True))
    for job in (second, third):
        in_a_new_engine(kind, tmp_path, job)
    assert (second.cached_tokens, third.cached_tokens) == (0, 192)


def test_only_the_owner_reads_entries_and_only_their_own(tmp_path, monkeypatch):
    in_a_new_engine("paged", folder := tmp_path / "new/kv", Generating(text(200), 1))
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    in_a_new_engine("paged", folder, job := Generating(text(200), 1))
    assert job.cached_tokens == 0


def test_the_limit_deletes_the_ends_of_the_least_used_texts_and_no_other_file(tmp_path):
    (notes := tmp_path / "notes.kv").write_text("mine")
    os.utime(notes, (0, 0))

    def cached(seed):
        in_a_new_engine("paged", tmp_path, job := Generating(text(321, seed), 1), disk_bytes=50 * 4096)
        assert len(list(tmp_path.iterdir())) <= 50 + 1
        return job.cached_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0)] == [0, 0, 320, 0, 320]
    assert 0 < cached(1) < 320
    assert notes.read_text() == "mine"


def test_a_full_disk_loses_only_cache(toy, tmp_path):
    """A limit on files' sizes makes each write fail part of the way, as a full disk does."""
    script = "import sys, tokenloom; model = tokenloom.load(sys.argv[1], disk_cache=sys.argv[2]); "
    script += f"print(model.generate({PROMPT}, **{OPTIONS}).token_ids)"
    result = subprocess.run(
        [sys.executable, "-c", script, toy("llama"), tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert result.stdout == f"{once(toy('llama'), None).token_ids}\n"
    assert (result.returncode, result.stderr.count("could not be kept"), list(tmp_path.iterdir())) == (0, 1, [])


KILLED = """
import os, signal, sys, tokenloom
replace, left = os.replace, iter(range(7))

def dying(unfinished, path):
    if next(left, None) is None:
        os.truncate(unfinished, 50)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(unfinished, path)

os.replace = dying
tokenloom.load(sys.argv[1], disk_cache=sys.argv[2]).generate({}, max_tokens=1)
"""


def test_a_kill_while_writing_loses_only_cache(toy, tmp_path, monkeypatch):
    killed = subprocess.run([sys.executable, "-c", KILLED.format(PROMPT), toy("llama"), tmp_path])
    assert (killed.returncode, len(list(tmp_path.glob("*unfinished")))) == (-signal.SIGKILL, 1)
    monkeypatch.setattr("tokenloom.engine.cache.entry_folder._ABANDONED_SECONDS", -1)
    resumed = once(toy("llama"), tmp_path)
    assert (resumed.usage.cached_tokens, resumed.tokens) == (7 * 16, once(toy("llama"), None).tokens)
    assert {path.suffix for path in tmp_path.iterdir()} == {".kv"}


def test_a_server_keeps_each_keys_prefixes_apart_across_a_restart(toy, tmp_path):
    def cached(url, key):
        body = {"prompt": PROMPT, "max_tokens": 1}
        return send(url, "/v1/completions", body, {"x-api-key": key})[2]["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    (block,) = manual.blocks("disk-cache.md")
    flags = block.code.split()[3], tmp_path, "--api-key", "one", "--api-key", "two"
    with serving(toy("llama"), *flags) as url:
        assert cached(url, "one") == 0
        eventually(lambda: len(list(tmp_path.glob("*.kv"))) == 18)
    with serving(toy("llama"), *flags) as url:
        assert [cached(url, key) for key in ("two", "one")] == [0, 288]


def test_what_cannot_be_kept_is_refused(toy, tmp_path):
    (tmp_path / "file").touch()
    for loading, problem in [
        ({"disk_cache": tmp_path / "file"}, "disk_cache cannot be kept in"),
        ({"disk_cache_bytes": 1}, "needs disk_cache"),
        ({"disk_cache": tmp_path, "backend": "transformers"}, "takes no disk_cache"),
    ]:
        with pytest.raises(ArgumentError, match=problem):
            tokenloom.load(toy("llama"), **loading)
