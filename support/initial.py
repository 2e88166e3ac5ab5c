"""Starting weights for the Visual News model, on which its paper is silent.

With PyTorch's defaults, attention starts out flat and its result is small beside the residual, so
a token learns of its neighbours only after many thousands of steps. These start it off looking
at them. Every weight is then trained as usual.
"""

import torch
from torch import nn


@torch.no_grad()
def start_embeddings(word: nn.Embedding, position: nn.Embedding, lstm: nn.LSTM | None) -> None:
    """Small words, and sinusoids for positions, which the LSTM at first passes through."""
    length, width = position.weight.shape
    nn.init.normal_(word.weight, std=0.3)
    unit = torch.arange(width)
    angles = torch.arange(length)[:, None] * 100 ** (-2 * (unit // 2) / width)
    position.weight.copy_(torch.sin(angles + unit % 2 * torch.pi / 2) * (1.4 if lstm else 0.75))
    if lstm:
        weight, bias = lstm.get_parameter("weight_ih_l0"), lstm.get_parameter("bias_ih_l0")
        weight.view(4, width, width)[2] = torch.eye(width)  # the candidate is the input
        bias.view(4, width).copy_(
            torch.tensor([[3.0], [-3.0], [0.0], [3.0]])
        )  # write, forget, show


@torch.no_grad()
def start_audible(*layers: nn.Linear) -> None:
    """Layers in a row that must not shrink what passes through them."""
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight, gain=1.5)


@torch.no_grad()
def start_local(query: nn.Linear, key: nn.Linear, heads: int) -> None:
    """With equal projections, like attends to like, and so a position to those near it."""
    nn.init.orthogonal_(query.weight, gain=4 / (query.out_features / heads) ** 0.25)
    key.weight.copy_(query.weight)
