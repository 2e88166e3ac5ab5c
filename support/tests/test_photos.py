"""Every kind of photo shows the same picture."""

import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import data
from support.reading.photos import open_image
from support.tests.helpers import (
    RESNET,
    ROW,
    TINY,
    both_models,
    in_scratch_folder,  # noqa: F401
    needs,
    photo,
    run,
    run_json,
    write_rows,
)


def odd_images():
    """Files that all show the same thing: dark grey on the left, white on the right."""
    grey = np.full((32, 48), 255, np.uint8)
    grey[:, :24] = 64
    plain = Image.fromarray(grey)
    clear = Image.fromarray(np.dstack([grey * 0 + 64] * 3 + [(grey == 64) * np.uint8(255)]))
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    plain.save("grey.jpg")
    plain.convert("P").save("palette.png")
    clear.save("transparent.png")
    clear.save("transparent.gif")
    plain.convert("CMYK").save("cmyk.jpg")
    Image.fromarray(grey.astype(np.uint16) * 257).save("sixteen.png")
    plain.save("modern.webp", lossless=True)
    plain.transpose(Image.Transpose.ROTATE_90).save("rotated.jpg", exif=exif)
    # The same, beside a tag of the wrong type: the picture's width, as text.
    entries = struct.pack(">HHI4sHHIHH", 256, 2, 4, b"abc\0", 0x0112, 3, 1, 6, 0)
    mistyped = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    plain.transpose(Image.Transpose.ROTATE_90).save("mistyped.jpg", exif=mistyped)
    plain.save("broken-exif.jpg", exif=b"Exif\0\0MM\0*\xff\xff")
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "a" * 2**21, zip=True)
    plain.save("long-notes.png", pnginfo=notes)
    plain.resize((2, 1), Image.Resampling.NEAREST).save("tiny.png")
    plain.resize((6000, 3), Image.Resampling.NEAREST).save("wide.png")
    plain.save("really-a-png.jpg", "PNG")
    return sorted(path.name for path in Path().iterdir())


def test_every_kind_of_image_shows_the_same_picture():
    for name in odd_images():
        pixels = data.crop(open_image(name)).float()
        assert pixels.shape == (224, 224, 3)
        assert (pixels[:, :20] - 64).abs().max() < 6 and pixels[:, -20:].min() > 249, name


def test_a_photo_that_is_already_open_is_turned_and_the_callers_is_not():
    odd_images()
    with Image.open("rotated.jpg") as image:
        assert (open_image(image).size, image.size) == ((48, 32), (32, 48))


@pytest.mark.slow
@both_models
def test_every_kind_of_image_trains_and_captions(capsys, paper):
    names = odd_images()
    write_rows(
        "a.jsonl", [{"caption": "A grey wall", "article": f"Wall {n}.", "image": n} for n in names]
    )
    run(paper, "train", "--data", "a.jsonl", *TINY, *RESNET, "--features", "live", "--epochs", 1)
    assert "14 samples" in capsys.readouterr().err
    Path("story.txt").write_text("Ann Lee left Rome.")
    for name in names:
        assert "caption" in run_json(
            capsys, paper, "caption", "--article", "story.txt", "--image", name
        )


def test_a_heic_photo():
    needs("pillow_heif").from_pillow(Image.new("RGB", (64, 48), "white")).save("a.heic")
    assert open_image("a.heic").size == (64, 48)


def test_live_features_follow_a_moved_folder_of_images(capsys):
    write_rows("a.jsonl", [ROW | {"image": Path(photo("images/a.jpg")).name}])
    run(data, "prepare", "a.jsonl", "--out", "out", *RESNET, "--features", "live")
    Path("images").rename("moved")
    run(data, "prepare", "out", "--images", "moved")
    assert Path("out/features.npy").exists()
