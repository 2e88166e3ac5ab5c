"""Starting weights for the Visual News model, on which its paper is silent.

With PyTorch's defaults, attention starts out flat and its result is small beside the residual, so
a token learns of its neighbours only after many thousands of steps. These start it off looking
at them. Every weight is then trained as usual.
"""

from typing import Any

import torch
from torch import nn


def _start_embedding(embedding: Any) -> None:
    """Small words, and sinusoids for positions, which the LSTM at first passes through."""
    (length, width), lstm = embedding.position.weight.shape, embedding.lstm
    nn.init.normal_(embedding.word.weight, std=0.3)
    unit = torch.arange(width)
    angles = torch.arange(length)[:, None] * 100 ** (-2 * (unit // 2) / width)
    waves = torch.sin(angles + unit % 2 * torch.pi / 2)
    embedding.position.weight.copy_(waves * (1.4 if lstm else 0.75))
    if lstm:
        lstm.weight_ih_l0.view(4, width, width)[2] = torch.eye(width)  # the candidate is the input
        write_forget_show = torch.tensor([[3.0], [-3.0], [0.0], [3.0]])
        lstm.bias_ih_l0.view(4, width).copy_(write_forget_show)


def _start_audible(aoa: Any, reads_image: bool = False) -> None:
    """Layers in a row must not shrink what passes through. ResNet features are large already."""
    for layer in [aoa.attention.out, aoa.information] + [aoa.attention.value] * (not reads_image):
        nn.init.xavier_uniform_(layer.weight, gain=1.5)


def _start_local(attention: Any) -> None:
    """With equal projections, like attends to like, and so a position to those near it."""
    width = attention.query.out_features / attention.heads
    nn.init.orthogonal_(attention.query.weight, gain=4 / width**0.25)
    attention.key.weight.copy_(attention.query.weight)


@torch.no_grad()
def start_visual_news(model: Any) -> None:
    _start_embedding(model.encoder.embedding)
    _start_embedding(model.embedding)
    model.embedding.word.weight.copy_(model.encoder.embedding.word.weight)
    for layer in model.encoder.layers:
        _start_audible(layer.aoa)
        _start_local(layer.aoa.attention)
        if layer.visual_selective:
            _start_audible(layer.visual_selective.aoa, reads_image=True)
            nn.init.ones_(layer.visual_selective.gate.bias)  # open
    for layer in model.layers:
        for aoa in (layer.masked, *layer.multi_modal):
            _start_audible(aoa)
    for weights in model.switches.parameters():
        nn.init.zeros_(weights)  # each source starts with an equal share
