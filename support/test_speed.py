"""Each fast route gives the plain form's numbers."""

import pytest
import torch
from torch.testing import assert_close

from support import speed


@pytest.mark.parametrize("scale", [1, 300])
def test_log_probability_equals_log_softmax(scale):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((5, 4), (7, 4), (7,)))
    target, upstream = torch.tensor([0, 6, 3, 3, 1]), torch.randn(5)
    fast = speed.log_probability(scale * x, weight, bias, target)
    plain = (scale * x @ weight.T + bias).log_softmax(1)[range(5), target]
    assert_close(fast, plain)
    gradients = [torch.autograd.grad(y, (x, weight, bias), upstream) for y in (fast, plain)]
    assert_close(*gradients, atol=1e-4 * scale, rtol=1e-4)


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, x = speed.Dropout(0.2), torch.ones(50_001, 4)
    y = dropout(x)
    assert y.unique().tolist() == [0, 1.25]
    assert_close((y == 0).float().mean(0), torch.full((4,), 0.2), atol=0.01, rtol=0)
    assert_close(y.T.corrcoef(), torch.eye(4), atol=0.02, rtol=0)
    assert not torch.equal(y, dropout(x)) and torch.equal(dropout.eval()(x), x)
