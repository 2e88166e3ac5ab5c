"""`caption --explain`: an explanation as a self-contained web page, or as a picture."""

import base64
import io
from pathlib import Path

import jinja2

from support.base.files import check_ours, replacing
from support.base.messages import UserError
from support.reading.photos import Photo, open_image
from support.showing import figures
from support.showing.explaining import COLOURS, MARGIN, SHARES, Explanation

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
_MARK = b'Software\0news-captioning|"application/json" id="steps"'  # in our pictures and pages


def jpeg(source: Photo, side: int) -> str:
    """The photo in base64, at most this many pixels a side."""
    photo = open_image(source)
    photo.thumbnail((side, side))
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=88)
    return base64.b64encode(file.getvalue()).decode()


def render(explanation: Explanation) -> bytes:
    page = TEMPLATES.get_template("attention_page.html").render(
        explanation._asdict(),
        jpeg=explanation.photo and jpeg(explanation.photo, 900),
        weights=[step._asdict() for step in explanation.steps],
        sources=SHARES,
        colours=COLOURS,
        margin=100 * MARGIN,
    )
    return page.encode()


def write_explanation(path: Path, explanation: Explanation, image: Photo | None) -> None:
    draw = {".html": render, ".htm": render, ".png": figures.draw}.get(path.suffix.lower())
    if not draw:
        raise UserError(f"Cannot write the explanation to {path}. Name an .html or a .png file.")
    if isinstance(image, str | Path) and Path(image).resolve() == path.resolve():
        raise UserError(f"{path} is the photo itself. Give --explain another name.")
    check_ours(path, "--explain", _MARK)
    content = draw(explanation)
    with replacing(path) as file:
        file.write(content)
