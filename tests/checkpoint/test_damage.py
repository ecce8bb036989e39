"""Whatever happens to a file's header, it loads and runs, or is refused with a clear error."""

import contextlib
import json
import math
import struct
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.format_cases import case

from tokenloom import CheckpointError, GenerationError
from tokenloom.checkpoint.safetensors import ELEMENT_TYPES, read_safetensors

TELLING_BYTES = st.sampled_from(b'\x00\x01\x02\x7f\x80\xff"[]{},:-.e0189()KQRqhtu') | st.integers(0, 255)
EDITS = st.lists(
    st.tuples(st.integers(0, 2**31), TELLING_BYTES, st.sampled_from([1, 1, 1, 4, 8])), min_size=1, max_size=3
)


def tensor_list(data):
    return range(data.index(b"token_embd.weight") - 8, data.rindex(b".weight") + 40)


def header(data):
    return range(8 + struct.unpack_from("<Q", data)[0])


def quant_state(data):
    start = data.index(b'{"quant_type"')
    return range(start, data.index(b"}", start) + 1)


PACKED = ("mlx", "bitsandbytes-4", "bitsandbytes-8", "fp8-blocks", "compressed-w8a8", "compressed-floats")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "file", "region"),
    [
        *((name, "model.safetensors", header) for name in (*PACKED, "v2-head")),
        ("pytorch-views", "pytorch_model.bin", lambda data: range(data.index(b"byteorder"))),
        ("pytorch-views", "pytorch_model.bin", lambda data: range(data.index(b"PK\x01\x02", -1000), len(data))),
        ("pytorch-legacy", "pytorch_model.bin", lambda data: range(data.index(b"_metadata"))),
        ("meta-llama3", "consolidated.01.pth", lambda data: range(data.index(b"byteorder"))),
        ("gguf-llama3", "toy.gguf", lambda data: range(data.index(b"tokenizer.ggml.tokens") + 60)),
        ("gguf-k", "toy.gguf", tensor_list),
        ("bitsandbytes-4", "model.safetensors", quant_state),
    ],
    ids=[
        *PACKED,
        "safetensors",
        "pickle",
        "zip directory",
        "legacy pickle",
        "meta",
        "gguf metadata",
        "gguf tensors",
        "quant state",
    ],
)
def test_damaged_headers(tmp_path, name, file, region):
    copy = case(name).copy(tmp_path)
    whole = (copy.folder / file).read_bytes()
    places, refusals = region(whole), []

    @settings(max_examples=60)
    @given(edits=EDITS, cut=st.sampled_from([False] * 9 + [True]))
    def check(edits, cut):
        data = bytearray(whole)
        for seed, byte, length in edits:
            at = places[seed * 2654435761 % len(places)]  # small draws are common, and would all be at the start
            data[at : at + length] = bytes([byte]) * length
        (copy.folder / file).unlink()
        (copy.folder / file).write_bytes(data[:at] if cut else data)
        try:
            with copy.load(threads=1) as model:
                model.logits([5, 6])
        except (CheckpointError, GenerationError) as error:  # another type of the same size can decode to NaN
            refusals.append(error)

    check()
    assert len(refusals) > 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PACKED)
def test_tensors_of_another_type_or_shape(tmp_path, name):
    """Random bytes seldom leave a header whole. These edits do, and so they reach the packing's reader."""
    copy = case(name).copy(tmp_path)
    whole = (path := copy.folder / "model.safetensors").read_bytes()
    end, random = len(header(whole)), Random(0)
    for _ in range(30):
        entries = json.loads(whole[8:end])
        entry = entries[random.choice([key for key in entries if ".0." in key and "norm" not in key])]
        size = entry["data_offsets"][1] - entry["data_offsets"][0]
        if random.random() < 0.5:
            entry["dtype"] = random.choice([code for code, (_, each) in ELEMENT_TYPES.items() if size % each == 0])
        count, rows = size // ELEMENT_TYPES[entry["dtype"]][1], (entry["shape"] or [1])[0]
        shapes = [count], [1, count], [count, 1, 1], [rows, count // rows], [count // rows, rows], []
        entry["shape"] = random.choice([shape for shape in shapes if math.prod(shape) == count])
        text = json.dumps(entries).encode()
        path.unlink()
        path.write_bytes(struct.pack("<Q", len(text)) + text + whole[end:])
        with contextlib.suppress(CheckpointError, GenerationError), copy.load(threads=1) as model:
            model.logits([5, 6])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"x": {"shape": [2**40, 2**20], "data_offsets": [0, 2**60]}}, "cut off.*'x' ends at"),
        ({"x": {"shape": [2**61] * 8}}, "size of 'x' does not match"),
        ({"x": {"shape": [-4, -4]}}, "damaged header entry for 'x'"),
        ({"x": {"shape": [1] * 1000}}, "damaged header entry for 'x'"),
        ({"x": {"dtype": "F4"}}, "'x' has the type 'F4'"),
        ({"x": {}, "y": {}}, "'x' overlaps 'y'"),
    ],
)
def test_absurd_safetensors_entries(tmp_path, entries, message):
    usual = {"dtype": "U8", "shape": [16], "data_offsets": [0, 16]}
    header = json.dumps({name: usual | entry for name, entry in entries.items()}).encode()
    (tmp_path / "x").write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
    with pytest.raises(CheckpointError, match=message):
        read_safetensors(tmp_path / "x")
