"""An explanation as one self-contained web page, from attention_page.html."""

import base64
import io

import jinja2

from data import Photo
from support.app.explaining import SHARES, Explanation
from support.app.figures import MARGIN
from support.corpus.images import open_image
from support.training.curves import COLOURS

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("support.app", "."), autoescape=True)


def jpeg(source: Photo, side: int) -> str:
    """In base64."""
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
