"""Opening a photo: any format as RGB, with its camera's rotation applied."""

import io
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from support.base.aliases import StrPath
from support.base.digests import file_digest
from support.base.messages import UserError

Photo = StrPath | Image.Image

MAX_PIXELS = 100_000_000
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # bytes: photo editors keep more than Pillow's 1 MB of notes


def upright_rgb(image: Image.Image) -> Image.Image:
    """Any picture as 8-bit RGB, turned as its camera says, and on white if it is transparent."""
    image = image.copy()
    with suppress(Exception):  # it turns the picture first, and only then fails on a mistyped tag
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow would clip 16-bit grey to white
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        white = 65535 if ";16" in image.mode or values.max() > 255 else 255
        white = 1 if image.mode == "F" and values.max() <= 1 else white
        image = Image.fromarray((values / white * 255).round().clip(0, 255).astype(np.uint8))
    if ("A" in image.getbands() and image.mode != "LAB") or "transparency" in image.info:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


class BadImage(UserError):
    def __init__(self, name: object, reason: str, cause: object = "") -> None:
        self.reason = reason
        self.detail = f"{name} ({cause})" if cause else str(name)
        super().__init__(f"{self.detail}: {reason}. Give a whole JPEG, PNG or WebP file.")


def is_address(name: str) -> bool:
    return bool(re.fullmatch(r"(https?|ftp|s3|gs)://\S+", name, re.I))


def decode_image(content: bytes, name: object, formats: list[str] | None = None) -> Image.Image:
    if re.match(rb"....ftyp(hei|hev|mif1)", content, re.S):
        try:
            import pillow_heif
        except ImportError:
            raise BadImage(name, "HEIC image, which needs `pip install pillow-heif`") from None
        pillow_heif.register_heif_opener()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own about the size, and about odd EXIF
            image = Image.open(io.BytesIO(content), formats=formats)
            if image.width * image.height > MAX_PIXELS:  # known from the header alone
                raise Image.DecompressionBombError
            return upright_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(name, f"image over {MAX_PIXELS // 10**6} megapixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        cause = "" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadImage(name, "truncated or unreadable image", cause) from None


def open_image(photo: Photo) -> Image.Image:
    if isinstance(photo, Image.Image):
        return upright_rgb(photo)
    if is_address(str(photo)):
        raise BadImage(photo, "image is a web address, and nothing is fetched")
    if not os.path.isfile(photo) or not os.access(photo, os.R_OK):
        raise BadImage(photo, "missing image")
    if not (content := Path(photo).read_bytes()):
        raise BadImage(photo, "empty image")
    return decode_image(content, photo)


def photo_digest(path: str) -> str:
    return file_digest(Path(path)) if os.path.isfile(path) and os.access(path, os.R_OK) else ""


def find_moved_images(corpus: Any, folder: str) -> None:
    """Find how many of the leading folders in each stored path must give way to `folder`."""
    some = np.linspace(0, len(corpus.samples) - 1, 50).astype(int)
    first = corpus.record(0)["image"]
    if os.path.isfile(first) and Path(first).is_relative_to(os.path.abspath(folder)):
        return
    for depth in range(1, len(re.split(r"[/\\]", first))):
        corpus.images_moved = depth, os.path.abspath(folder)
        if all(os.path.isfile(corpus.record(index)["image"]) for index in some):
            return
    corpus.images_moved = None
    if not os.path.isfile(first):
        raise UserError(f"{folder} lacks images such as {first or 'any'}. Check --images.")
