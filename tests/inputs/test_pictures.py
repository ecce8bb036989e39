"""Pictures as cameras, phones and programs save them."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.picture_toys import as_base64, as_url, asking, drawn, saved

from tokenloom import ArgumentError
from tokenloom.inputs.pictures import read_picture, with_paths

PICTURE = drawn(60, 40)
GREY = PICTURE.convert("L")


def pixels(source):
    return np.asarray(read_picture("It", {"type": "image", "image": source}).decoded()).astype(int)


def png(width, height, depth=8, colour=0, rows=b""):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_every_way_to_give_one(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(saved(PICTURE))
    wrapped = as_url(PICTURE).rstrip("=")[:80] + "\n" + as_url(PICTURE).rstrip("=")[80:]
    parts = [
        {"type": "image", "image": each}
        for each in (PICTURE, np.asarray(PICTURE), saved(PICTURE), path, str(path), wrapped)
    ]
    parts += [
        {"type": "image", key: each}
        for key, each in (("path", str(path)), ("url", path.as_uri()), ("base64", as_base64(PICTURE)))
    ]
    parts += [
        {"type": "image_url", "image_url": each}
        for each in (as_url(PICTURE), {"url": as_url(PICTURE), "detail": "low"})
    ]
    for part in with_paths([{"content": parts}])[0]["content"]:
        assert read_picture("It", part).decoded().tobytes() == PICTURE.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, 270)])
def test_a_rotated_picture_is_set_upright(format, orientation, turn):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(PICTURE.rotate(turn, expand=True), format, exif=exif, **{"quality": 100} if format != "TIFF" else {})
    assert np.abs(pixels(file) - PICTURE).mean() < 6


def test_grey_cmyk_and_sixteen_bits():
    grey, deep = np.asarray(GREY.convert("RGB")), Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    for file in (
        saved(GREY),
        saved(deep),
        saved(deep, "TIFF"),
        saved(deep, "PPM"),
        saved(Image.fromarray(np.float32(GREY) / 255), "TIFF"),
    ):
        assert np.array_equal(pixels(file), grey)
    assert np.abs(pixels(saved(PICTURE.convert("CMYK"), "JPEG", quality=100)) - PICTURE).mean() < 2
    rows = b"".join(b"\0" + (row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in np.asarray(PICTURE))
    assert np.array_equal(pixels(png(60, 40, 16, 2, rows)), PICTURE)


def test_what_is_transparent_is_white():
    ink = Image.new("RGBA", (2, 1))
    ink.putpixel((0, 0), (0, 0, 0, 255))
    for file in (saved(ink), saved(ink.convert("LA")), saved(ink, "GIF"), saved(ink.quantize()), ink):
        assert pixels(file).tolist() == [[[0, 0, 0], [255, 255, 255]]]


def test_a_pillow_image_is_copied():
    image = PICTURE.copy()
    picture = read_picture("It", {"type": "image", "image": image})
    image.paste("red", (0, 0, 60, 40))
    assert picture.decoded().tobytes() == PICTURE.tobytes()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(PICTURE, "JPEG")[:900], "is damaged"),
        (saved(PICTURE)[:-200], "is damaged"),
        (b"", "is damaged, or is not in one of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not in one of the formats"),
        (b"\0\0\0\x18ftypheic" + bytes(50), "is in HEIC"),
        (png(9000, 9000), "has 9,000 by 9,000 pixels, and the limit is 80,000,000"),
        (png(10000, 10000), "the limit is 80,000,000"),
        (png(60000, 60000), "the limit is 80,000,000"),
        ("data:image/png;base64,???", "is not valid base64"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("a.png", "its server opens no path"),
        (None, "must be a data URL, a path"),
        (np.zeros((2, 2, 7), np.uint8), "an array of uint8"),
    ],
    ids=range(13),
)
def test_refusals(source, message):
    with pytest.raises(ArgumentError, match=message):
        pixels(source)


def test_a_missing_file(tmp_path):
    with pytest.raises(ArgumentError, match=r"Cannot read the picture '.*none\.png': No such file"):
        read_picture(
            "It", with_paths([{"content": [{"type": "image", "path": "none.png"}]}], tmp_path)[0]["content"][0]
        )
    assert with_paths(asking("Hi")) == asking("Hi")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]), st.integers(0, 400), st.integers(0, 255))
def test_a_changed_byte_gives_a_picture_or_a_refusal(format, at, byte):
    file = bytearray(saved(PICTURE, format))
    file[at % len(file)] = byte
    try:
        outcome = pixels(file).shape[2]
    except ArgumentError as error:
        outcome = error.code
    assert outcome in (3, "bad_picture")


def test_damaged_exif_data_does_not_spoil_a_picture():
    tags = struct.pack(">HHHIHH", 2, 0x112, 3, 1, 6, 0) + struct.pack(">HHI4sI", 0x11A, 2, 3, b"72", 0)
    assert pixels(saved(PICTURE, "JPEG", exif=b"Exif\0\0MM\0*\0\0\0\x08" + tags)).shape == (60, 40, 3)
    np.testing.assert_array_equal(pixels(saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense")), pixels(PICTURE))


def test_arrays_of_other_types():
    np.testing.assert_array_equal(pixels(np.asarray(GREY, np.int32)), pixels(GREY))
    for array, message in ((np.zeros((3, 9, 9)), "an array of uint8"), (np.zeros((0, 0), np.uint8), "no pixels")):
        with pytest.raises(ArgumentError, match=message):
            pixels(array)
    with pytest.raises(ArgumentError, match="must be a path"):
        read_picture("It", with_paths([{"content": [{"type": "image", "image": "~\0/a"}]}])[0]["content"][0])
