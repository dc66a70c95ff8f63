"""Transparent images and those of more than 8 bits, in folders and from code."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from regrad_bench.data.image_folder import decode_image, survey_files
from regrad_bench.data.plugin import plugin_source

SHAPE = np.tri(8, dtype=bool)
RAMP = np.arange(1024).reshape(32, 32)


def decoded(paths, channels=1):
    paths = list(map(str, paths))
    survey = survey_files(paths, "set")
    return np.stack([decode_image(path, survey.side, channels, survey.window) for path in paths])


def saved(folder, *arrays, suffix=".png"):
    paths = [folder / f"{number}{suffix}" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        Image.fromarray(array.astype(np.uint16)).save(path)
    return paths


def write_png(path, samples):
    """Pillow writes no colour in 16 bits."""
    height, width, bands = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(path, samples, deflate):
    height, width, bands = samples.shape
    strip = (zlib.compress if deflate else bytes)(samples.astype("<i2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: min(bands, 2)}
    tags |= {273: 8, 277: bands, 279: len(strip), 339: 2 if samples.min() < 0 else 1}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(strip))
    path.write_bytes(start + strip + struct.pack("<H", len(tags)) + entries + bytes(4))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0), (240, 0)])
@pytest.mark.parametrize("name", ["RGBA.png", "LA.png", "RGBA.tif", "P.png", "P.gif"])
def test_a_drawing_on_a_transparent_ground_keeps_its_shape(tmp_path, name, ink, ground):
    """The hidden pixels have the ink's colour, so only alpha holds the shape."""
    if name.startswith("P"):
        image = Image.frombytes("P", (8, 8), SHAPE.tobytes())
        image.putpalette([ink] * 6)
        image.save(tmp_path / name, transparency=0, optimize=False)
    else:
        image = Image.new(name[:-4], (8, 8), f"rgb({ink},{ink},{ink})")
        image.putalpha(Image.fromarray(SHAPE))
        image.save(tmp_path / name)
    np.testing.assert_array_equal(decoded([tmp_path / name])[0, 0], np.where(SHAPE, ink, ground))


def test_a_drawing_in_black_and_white_keeps_both_and_soft_edges_blend(tmp_path):
    grey, alpha = np.tile([[0, 255], [0, 0]], (4, 4)), np.tile([[255, 255], [128, 0]], (4, 4))
    Image.fromarray(np.dstack([grey, alpha]).astype(np.uint8)).save(tmp_path / "a.png")
    assert decoded([tmp_path / "a.png"])[0, 0, :2, :2].tolist() == [[0, 255], [64, 128]]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_each_depth_fills_a_byte_and_a_dark_image_stays_dark(tmp_path, bits, suffix):
    bright = RAMP * 2**bits // 1024
    images = decoded(saved(tmp_path, bright, bright // 8, suffix=suffix))
    np.testing.assert_array_equal(images[:, 0], [RAMP // 4, RAMP // 32])


def test_a_narrow_band_of_values_is_spread_out(tmp_path):
    np.testing.assert_array_equal(decoded(saved(tmp_path, 32000 + RAMP))[0, 0], RAMP // 4)


def test_a_hot_pixel_takes_no_contrast_and_a_lone_spot_stays(tmp_path):
    spot = np.zeros((128, 128), int)
    spot[0, 0] = 1
    ramps = np.tile(RAMP, (4, 4))
    hot = decoded(saved(tmp_path, ramps + 65535 * spot))
    np.testing.assert_array_equal(hot[0, 0], ramps // 4 + 255 * spot)
    np.testing.assert_array_equal(decoded(saved(tmp_path, 1023 * spot))[0, 0], 255 * spot)


@pytest.mark.parametrize("kind", ["RGB", "RGBA", "LA", "TIFF", "deflated TIFF"])
def test_ten_bits_of_colour_in_sixteen_keep_their_contrast(tmp_path, kind):
    colours = np.dstack([RAMP] * 3 if kind == "LA" else [RAMP, RAMP.T, 1023 - RAMP])
    opaque, path = np.full_like(RAMP, 65535), tmp_path / "image"
    if "TIFF" in kind:
        write_tiff(path, colours, deflate=kind != "TIFF")
    else:
        bands = {"RGB": [colours], "RGBA": [colours, opaque], "LA": [RAMP, opaque]}[kind]
        write_png(path, np.dstack(bands))
    np.testing.assert_array_equal(decoded([path], 3)[0], colours.transpose(2, 0, 1) // 4)


def test_signed_pixels_keep_their_order(tmp_path):
    write_tiff(tmp_path / "ct.tif", RAMP[..., None] - 1000, deflate=False)
    np.testing.assert_array_equal(decoded([tmp_path / "ct.tif"])[0, 0], RAMP // 4)


def test_a_set_from_code_has_one_scale_too(tmp_path, pixels):
    for name, ramp in {"dark": RAMP // 8, "bright": RAMP}.items():
        write_png(tmp_path / name, np.dstack([ramp] * 3))
    with Image.open(tmp_path / "dark") as dark, Image.open(tmp_path / "bright") as bright:
        splits = {"train": [(dark, 0)] * 4, "test": [(bright, 0)]}
        data = plugin_source("mine", lambda: lambda: splits).load(32)
    np.testing.assert_array_equal(pixels(data.train)[0][0, 0], RAMP // 32)
    np.testing.assert_array_equal(pixels(data.test)[0][0, 0], RAMP // 4)
