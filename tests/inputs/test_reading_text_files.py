"""Reading a user's text file."""

import re

import numpy as np
import pytest

from tokenloom import ArgumentError
from tokenloom.inputs import text_files
from tokenloom.inputs.text_files import read_user_text


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    + [("", name) for name in ("utf-8", "utf-16-le", "utf-16-be")],
)
def test_encodings(tmp_path, mark, encoding):
    text_file = tmp_path / "text.txt"
    text_file.write_bytes(f"{mark}A café in 東京 🧵\r\nand more\n".encode(encoding))
    assert read_user_text(text_file, "text file") == "A café in 東京 🧵\nand more\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"caf\xe9", "is not UTF-8 at line 1"),
        (b"\xff\xfea\0b", "is not UTF-16"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not UTF-8"),
        (np.arange(40, dtype="<u2").tobytes(), "is not UTF-32"),
        ("中 is a word".encode("utf-16-le"), "is not text.*without a byte-order mark"),
        (b"a" * 101, "is over the limit of 100 bytes"),
        ("missing", "does not exist"),
        ("folder", "is a folder"),
    ],
)
def test_bad_files(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 100)
    if isinstance(data, bytes):
        (tmp_path / "x").write_bytes(data)
    elif data == "folder":
        (tmp_path / "x").mkdir()
    with pytest.raises(ArgumentError, match=f"^The text file {re.escape(str(tmp_path))}/x {cause}"):
        read_user_text(tmp_path / "x", "text file")
