"""An explanation as one self-contained web page, from page.html."""

import base64
import io

import jinja2

from support.app.explaining import SHARES, Explanation
from support.app.figures import MARGIN
from support.corpus.images import open_image
from support.training.curves import COLOURS

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("support.app", "."), autoescape=True)


def _jpeg(path: str) -> str:
    photo = open_image(path)
    photo.thumbnail((900, 900))
    file = io.BytesIO()
    photo.save(file, "JPEG", quality=88)
    return base64.b64encode(file.getvalue()).decode()


def render(explanation: Explanation) -> bytes:
    page = _TEMPLATES.get_template("page.html").render(
        explanation._asdict(),
        jpeg=explanation.photo and _jpeg(explanation.photo),
        weights=[step._asdict() for step in explanation.steps],
        sources=SHARES,
        colours=COLOURS,
        margin=100 * MARGIN,
    )
    return page.encode()
