"""Images of odd modes, sizes and orientations, and damaged ones."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from tests.datasets.images.samples import IMAGES, contents, encoded, write
from unbroken import InputError, load_images


def converted(data, **options):
    train, validation = load_images(write("one", {"image.PNG": data}), **options)
    assert validation is None
    return np.array(contents(train)[0][0])


@pytest.mark.parametrize(
    ("image", "kind", "pixel"),
    [
        (Image.new("L", (4, 4), 70), "PNG", [70]),
        (Image.new("1", (4, 4), 1), "PNG", [255]),
        (Image.new("I;16", (4, 4), 257 * 70), "PNG", [70]),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", [255]),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 51)), "PNG", [255, 204, 204]),
        (Image.new("RGB", (4, 4), (9, 80, 7)).quantize(), "GIF", [9, 80, 7]),
        (Image.new("RGB", (4, 4), (9, 9, 9)).quantize(), "PNG", [9]),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF", [0, 255, 255]),
    ],
)
def test_every_mode_becomes_grey_or_rgb(image, kind, pixel):
    assert converted(encoded(image, kind)).tolist() == [[pixel] * 4] * 4


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data = encoded(np.rot90(IMAGES[0]), kind, exif=exif, lossless=True)
    assert converted(data).tolist() == IMAGES[0].tolist()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_also_if_other_tags_are_faulty(orientation):
    def photo(*tags):
        entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)
        return encoded(IMAGES[0], "JPEG", exif=exif)

    turn, resolution_as_text = (274, 3, 1, orientation), (282, 2, 2, ord("a"))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(photo(turn))))
    assert converted(photo(turn, resolution_as_text)).tolist() == np.array(upright).tolist()


def test_unreadable_exif_is_ignored_but_damaged_pixels_are_not():
    assert converted(encoded(IMAGES[0], exif=b"Exif\0\0not a TIFF")).tolist() == IMAGES[0].tolist()
    png = encoded(IMAGES[0])
    with pytest.raises(InputError, match="Cannot read"):
        converted(png[:41] + bytes(8) + png[49:])


def test_a_transparent_palette_entry_becomes_white():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert converted(encoded(image, transparency=1)).tolist() == [[[255, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize("row", [[-0.03, 0.2, 1.0], [0.0, 0.2, 1.03]])
def test_a_little_overshoot_is_clipped(row):
    np.save("set.npy", [[row]])
    assert load_images("set.npy")[0][0][0].tolist() == [[[0, 51, 255]]]


@pytest.mark.parametrize(("brightest", "is_named"), [(1, True), (200, False)])
def test_a_set_that_is_nearly_black_is_named(brightest, is_named, capsys):
    np.save("set.npy", np.uint8([[[0, brightest, 0]], [[0, 0, 0]]]))
    load_images("set.npy")
    assert ("set.npy are nearly black" in capsys.readouterr().err) == is_named


def test_one_colour_image_anywhere_makes_a_set_colour():
    grey = dict.fromkeys((f"{i:02d}.png" for i in range(40)), encoded(IMAGES[0, ..., 0]))
    write("set", grey | {"z.png": encoded(IMAGES[0])})
    assert load_images("set", image_size=4)[0].shape == (3, 4, 4)


def test_scaling_keeps_the_centre_and_the_proportions():
    wide = np.zeros((16, 64, 3), np.uint8)
    wide[:8, 16:48] = (255, 0, 0)
    small = converted(encoded(wide), image_size=8, channels=1)
    assert small.shape == (8, 8, 1)
    assert (small[0] == 76).all()
    assert (small[-1] == 0).all()
    assert converted(encoded(wide), image_size=(2, 6)).shape == (2, 6, 3)


def test_a_messy_folder_equals_a_clean_one_also_when_zipped(capsys):
    def flat(mode, size, colour):
        return encoded(Image.new(mode, size, colour))

    clean = {
        "café/a.png": flat("RGB", (8, 8), (5, 5, 5)),
        "café/b.png": flat("RGB", (8, 8), (1, 2, 3)),
        "zoo/c.png": flat("RGB", (8, 8), (7, 8, 9)),
    }
    messy = {
        "zoo/deep/c.Png": flat("RGB", (8, 8), (7, 8, 9)),
        "cafe\u0301/b.PNG": flat("RGBA", (30, 11), (1, 2, 3, 255)),
        "cafe\u0301/a.png": flat("L", (8, 8), 5),
        **dict.fromkeys([".DS_Store", "zoo/._c.png", "__MACOSX/zoo/c.png", "zoo/x.mov"], b"?"),
        "zoo/@eaDir/c.png/SYNOPHOTO_THUMB_M.jpg": b"?",
    }
    wanted = [(part.fingerprint, part.classes) for part in load_images(write("clean", clean))]
    assert wanted[0][1] == ("café", "zoo")
    for path in (write("messy", messy), "messy", shutil.make_archive("messy", "zip", "messy")):
        assert [(part.fingerprint, part.classes) for part in load_images(path)] == wanted
        output = capsys.readouterr().err
        assert "left out: zoo/x.mov." in output
        assert "the commonest, 8×8" in output


def test_all_damaged_images_are_named_at_once():
    png, frames = encoded(IMAGES[0]), [Image.fromarray(IMAGES[1])]
    film = encoded(IMAGES[0], "GIF", save_all=True, append_images=frames)
    write("set", {"a.png": png, "b.jpg": b"<html>", "c.png": png[:70], "d.gif": film})
    with pytest.raises(InputError, match=r"b.jpg: it is not.*\n.*c.png: .*\n.*d.gif has several"):
        load_images("set")


@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    png = encoded(IMAGES[0])
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    with pytest.raises(InputError, match=r"image\.PNG has more than 80,000,000 pixels"):
        converted(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])


def test_photos_need_a_size():
    with pytest.raises(InputError, match=r"such as 300×400.*image_size=64"):
        converted(encoded(Image.new("L", (400, 300))))


@pytest.mark.parametrize("target", ["gone", "."])
def test_a_link_that_leads_nowhere_is_named(target):
    Path(write("set", {"a.png": encoded(IMAGES[0])}), "link").symlink_to(target)
    with pytest.raises(InputError, match=r"Cannot read .*set/link"):
        load_images("set")


def test_a_tiff_with_a_reduced_copy_is_one_picture():
    with TiffImagePlugin.AppendingTiffWriter("scan.tif", True) as file:
        for image, kind in ((IMAGES[0], 0), (IMAGES[0, :2, :2], 1)):
            Image.fromarray(image).save(file, "TIFF", tiffinfo={254: kind})
            file.newFrame()
    assert contents(load_images("scan.tif")[0])[0] == IMAGES[:1].tolist()
