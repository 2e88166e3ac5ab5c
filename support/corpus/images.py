"""Opening any picture file, with a clear error for one that cannot be used."""

import io
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from PIL import Image

from data import Photo, upright_rgb
from metrics import UserError, keep_old_names

MAX_PIXELS = 100_000_000
_ON_THE_WEB = "JPEG", "PNG", "GIF", "WEBP", "AVIF", "BMP"


class BadImage(UserError):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}. Give a whole JPEG, PNG or WebP file.")
        self.path = path
        self.reason = reason


def is_address(name: str) -> bool:
    return bool(re.fullmatch(r"(https?|ftp|s3|gs)://\S+", name, re.I))


@cache
def allow_heic() -> bool:
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
        return True
    return False


def _open(path: str) -> Image.Image:
    with open(path, "rb") as file:
        is_heic = re.match(rb"....ftyp(hei|hev|mif1)", file.read(12), re.S)
    if is_heic and not allow_heic():
        raise BadImage(path, "HEIC image, which needs `pip install pillow-heif`")
    return Image.open(path)


def open_image(path: Photo) -> Image.Image:
    if isinstance(path, Image.Image):  # open already
        return upright_rgb(path)
    path = str(path)
    if is_address(path):
        raise BadImage(path, "image is a web address, and nothing is fetched")
    if not os.path.isfile(path):
        raise BadImage(path, "missing image")
    if os.path.getsize(path) == 0:
        raise BadImage(path, "empty image")
    return _decode(path, lambda: _open(path))


def decode_image(content: bytes) -> Image.Image:
    """From a web page, so only in the web's own formats."""
    formats = [name for name in Image.registered_extensions().values() if name in _ON_THE_WEB]
    return _decode("A picture", lambda: Image.open(io.BytesIO(content), formats=formats))


def _decode(path: str, opener: Callable[[], Image.Image]) -> Image.Image:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's own size warning, and odd EXIF
            with opener() as image:
                if image.width * image.height > MAX_PIXELS:  # known from the header alone
                    raise Image.DecompressionBombError
                return upright_rgb(image)
    except Image.DecompressionBombError:
        raise BadImage(path, f"image over {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadImage(path, "truncated or unreadable image") from None


keep_old_names(__name__)
