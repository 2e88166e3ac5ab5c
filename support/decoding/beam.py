"""One beam search for every model: it keeps several captions at each step, not only the best."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import data

# step(t, last tokens (R,), state, memory) -> log-probabilities (R, V), the next state
NextToken = Callable[[int, Tensor, Any, Any], tuple[Tensor, Any]]
# block(log-probabilities (R, V), the tokens so far (R, t)) -> the same, with -inf for some words
Block = Callable[[Tensor, Tensor], Tensor]


def select(tree: Any, rows: Tensor | slice) -> Any:
    """These rows of every tensor in a tensor, or in nested tuples of tensors and Nones."""
    if isinstance(tree, tuple):
        parts = [select(part, rows) for part in tree]
        return tree._make(parts) if hasattr(tree, "_make") else tuple(parts)
    return None if tree is None else tree[rows]


def beam_search(
    step: NextToken,
    start: Tensor,
    state: Any,
    memory: Any,
    max_length: int,
    beam: int = 1,
    block: Block = lambda log_probs, _: log_probs,
    end: int = data.EOS,
    length_penalty: float = 1.0,
    rerank: Callable[[int, list[int]], float] | None = None,
) -> list[list[int]]:
    """For each of B samples, the best caption found: its tokens, without `start` (B,) and `end`.

    `state` belongs to a hypothesis and changes at each step; `memory` belongs to a sample and is
    only read. A caption scores its log-probability / length^length_penalty: without the penalty a
    beam favours the shortest. One that reaches `max_length` tokens ends there. A finished caption
    also scores rerank(its sample, its tokens), which must not be above 0.
    """
    device = start.device
    count = len(start)
    alive = torch.arange(count, device=device)  # the samples still being decoded
    rows = alive.repeat_interleave(beam)  # R = samples × beam hypotheses
    if beam > 1:
        state, memory = select((state, memory), rows)
    tokens = start[rows, None]  # (R, t + 1)
    scores = torch.full((count, beam), -torch.inf, device=device)
    scores[:, 0] = 0  # the copies of the empty caption must not all be extended
    best_scores = torch.full((count,), -torch.inf, device=device)
    best = torch.full((count, max_length), end, device=device)
    for t in range(max_length):
        log_probs, state = step(t, tokens[:, -1], state, memory)
        log_probs = block(log_probs, tokens[:, 1:])
        words = log_probs.shape[-1]
        extended = scores.view(-1, 1) + log_probs  # (R, V)
        scores, choice = extended.view(len(alive), -1).topk(beam)
        parents = choice // words + beam * torch.arange(len(alive), device=device)[:, None]
        tokens = torch.cat([tokens[parents.flatten()], (choice % words).view(-1, 1)], 1)

        ended = (choice % words == end) | (t == max_length - 1)  # (alive, beam)
        finished = (scores / (t + 1) ** length_penalty).masked_fill(~ended, -torch.inf)
        if rerank:
            for i, k in finished.isfinite().nonzero().tolist():
                [caption] = data.before_end(tokens[None, i * beam + k, 1:], end)
                finished[i, k] += rerank(int(alive[i]), caption)
        top, which = finished.max(1)
        better = top > best_scores[alive]
        best_scores[alive[better]] = top[better]
        best[alive[better], : t + 1] = tokens.view(len(alive), beam, -1)[better, which[better], 1:]
        scores = scores.masked_fill(ended, -torch.inf)

        # A log-probability only falls, so a sample is done once no hypothesis can catch up.
        going = scores.max(1).values / max_length**length_penalty > best_scores[alive]
        remaining = int(going.sum())
        if remaining == 0:
            break
        if remaining < len(alive) or beam > 1:
            state = select(state, parents[going].flatten())
        if remaining < len(alive):  # finished samples leave the batch
            alive, scores = select((alive, scores), going)
            tokens, memory = select((tokens, memory), going.repeat_interleave(beam))
    return data.before_end(best, end)
