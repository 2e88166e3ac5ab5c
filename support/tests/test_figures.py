"""An explanation as a picture."""

import io

import numpy as np
import pytest
from PIL import Image

from support.showing import figures
from support.tests.helpers import (
    by_hand,
    in_scratch_folder,  # noqa: F401
    needs,
)


def test_a_picture_keeps_the_photos_shape_and_is_brightest_where_the_attention_is():
    needs("matplotlib")
    drawn = figures.draw(by_hand(image=[0, 1, 0, 0], photo=Image.new("RGB", (400, 200), "red")))
    pixels = np.array(Image.open(io.BytesIO(drawn)).convert("RGB"))
    is_red = (pixels[..., 0] > 100) & (pixels[..., 1:] == 0).all(-1)
    red = pixels[is_red.any(1)][:, is_red.any(0), 0]
    assert red.shape[1] / red.shape[0] == pytest.approx(2, abs=0.05)
    corners = red[[2, 2, -3, -3], [2, -3, 2, -3]]
    assert corners.tolist() == pytest.approx([128, 255, 128, 128], abs=2)
