"""Locks, mapped files and memory, on whichever system this is."""

import hashlib
import os
import sys
import threading

import pytest
from PIL import Image

import tokenloom
from tokenloom import _native
from tokenloom.batch.results_file import ResultsFile
from tokenloom.inputs.pictures import named_path
from tokenloom.system import cores, files, host, mapping

IDS = list(range(1, 70))


def bits(source, **options):
    with tokenloom.load(source, **options) as model:
        return hashlib.sha256(model.logits(IDS)).hexdigest()


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"bits": 8, "cache_bits": 8}, {"precision": "exact"}], ids=str)
def test_every_instruction_set_gives_the_same_bits(tiny, monkeypatch, options):
    found = set()
    for threads, isa in enumerate((name for name, runs in _native.instruction_sets().items() if runs), 1):
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        found.add(bits(tiny, threads=threads, **options))
    assert len(found) == 1


def test_the_machine_is_described():
    assert 1 <= cores.performance_cores() <= host.visible_cpus() <= os.cpu_count()
    assert 2**27 < host.available_memory() < 2**45


def test_memory_that_was_given_back_can_be_used_again():
    memory = mapping.reserve(2**20, "a test")
    memory[:] = b"x" * 2**20
    mapping.give_back(memory[1:-1])
    memory[2**19] = 7
    assert (memory[0], memory[2**19], memory[-1]) == (ord("x"), 7, ord("x"))


def test_one_job_writes_a_file_while_anyone_reads_it(home):
    first = ResultsFile(path := home / "out.jsonl", "it")
    first.append(b"1\n")
    first.replace([b"2\n"])
    first.append(b"3\n")
    with pytest.raises(tokenloom.ArgumentError, match="Another job is writing"):
        ResultsFile(path, "it")
    assert path.read_bytes() == b"2\n3\n"
    first.close()
    ResultsFile(path, "it").close()


def test_a_second_writer_waits_for_the_first(home):
    order = []

    def second():
        with files.sole_writer(home / "partial"):
            order.append("second")

    with files.sole_writer(home / "partial"):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.2)
        with files.open_shared(home / "partial") as file:
            assert files.is_locked(file)
        order.append("first")
    thread.join()
    assert (order, list(home.iterdir())) == (["first", "second"], [])


def test_a_loaded_models_file_can_be_replaced(tiny, other):
    expected = bits(tiny), bits(other)
    with tokenloom.load(tiny) as old:
        files.write_whole(tiny / "model.safetensors", [(other / "model.safetensors").read_bytes()])
        assert (hashlib.sha256(old.logits(IDS)).hexdigest(), bits(tiny)) == expected


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_a_file_that_another_program_holds_is_named_and_kept(home):
    (path := home / "answers.csv").write_bytes(b"old")
    with path.open("rb"):  # as Excel does
        for change in lambda: files.write_whole(path, [b"new"]), lambda: files.remove_file(path):
            with pytest.raises(PermissionError, match=r"Another program has it open.*answers\.csv"):
                change()
    assert (path.read_bytes(), list(home.iterdir())) == (b"old", [path])


def test_a_new_file_waits_for_a_virus_scanner(home):
    with files.whole_file(path := home / "new") as file:
        file.write(b"whole")
        threading.Timer(0.2, next(home.glob(".*")).open("rb").close).start()
    assert path.read_bytes() == b"whole"


def test_a_folder_goes_while_a_file_in_it_is_mapped(home):
    (folder := home / "work/scratch").mkdir(parents=True)
    (folder / "floats").write_bytes(b"x" * 9)
    with files.open_shared(folder / "floats") as file, mapping.map_file(file) as mapped:
        files.remove_folder(folder, beside=folder.parent)
        folder.parent.rmdir()
        assert mapped[:] == b"x" * 9
    assert not list(home.iterdir())


def test_a_template_tells_the_date_without_padding(tiny):
    template = "{{ strftime_now('%-m %m %%-d') }}"
    with tokenloom.load(tiny, chat_template=template) as model:
        short, padded, literal = model.decode(model.encode([{"role": "user", "content": "x"}])).split()[:3]
    assert (short, literal) == (str(int(padded)), "%-d")


def test_packed_weights_are_kept_in_a_file_that_can_go_while_in_use(tiny, home, monkeypatch):
    expected = bits(tiny, bits=8)
    monkeypatch.setenv("TOKENLOOM_WEIGHTS", "file")
    with tokenloom.load(tiny, bits=8) as model:
        (packed,) = (home / "cache").iterdir()
        written = packed.stat()
        assert bits(tiny, bits=8) == expected
        assert os.path.samestat(packed.stat(), written)
        files.remove_file(packed)
        assert not packed.exists()
        assert (hashlib.sha256(model.logits(IDS)).hexdigest(), bits(tiny, bits=8)) == (expected, expected)


def test_prefixes_are_kept_on_disk(tiny, home):
    cached = []
    for _ in range(2):
        with tokenloom.load(tiny, disk_cache=home / "prefixes") as model:
            cached.append(model.generate("x" * 600, max_tokens=1).usage.cached_tokens)
    assert cached[0] == 0 < cached[1]


def test_a_quantised_folder_is_written_and_replaced(tiny, other, home):
    for source in tiny, other:
        tokenloom.quantize(source, home / "quantisé", method="nearest", bits=8, force=True)
        tokenloom.quantize(source, home / "fresh", method="nearest", bits=8, force=True)
        assert bits(home / "quantisé") == bits(home / "fresh")
    assert sorted(path.name for path in home.iterdir()) == ["fresh", "other", "quantisé", "tiny modèle"]


def test_a_long_grammar_is_tried_in_a_process_of_its_own(tiny):
    words = [f"word{index}" for index in range(1200)]
    with tokenloom.load(tiny) as model:
        assert model.generate("x", grammar="start: " + " | ".join(f'"{word}"' for word in words)).text in words


def test_a_picture_is_found_by_its_url(home):
    Image.new("RGB", (1, 1)).save(path := home / "chat é.png")
    assert named_path({"type": "image_url", "image_url": {"url": path.as_uri()}}).samefile(path)
