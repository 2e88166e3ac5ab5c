"""The same computations written the plain way, for the benchmark to time ours against."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence

import goodnews
import visualnews
from data import BOS, EOS, PAD, UNK, TextBatch
from support.beam import select


def goodnews_loss(model: goodnews.GoodNews, batch: goodnews.Batch) -> Tensor:
    """Every sample takes every step, and each step projects the keys and the output anew."""
    assert model.initial_state and model.image_attention and model.sentence_attention
    assert batch.image is not None and batch.sentences is not None
    captions, _ = pad_packed_sequence(batch.captions, padding_value=PAD)  # (T, B, 2)
    h, c = model.initial_state(batch.image.mean(1)).chunk(2, -1)
    losses = []
    for words in captions:
        I_t, _ = model.image_attention(h, model.image_attention.source(batch.image))
        article = model.sentence_attention.source(batch.sentences, batch.mask)
        A_t, _ = model.sentence_attention(h, article)
        gates = model.embed(words[:, 0]) + model.context_gates(torch.cat([I_t, A_t, h], -1))
        h, c = goodnews.lstm_step(gates, c)
        logits = model.output(model.dropout(h))
        losses.append(F.cross_entropy(logits, words[:, 1], ignore_index=PAD, reduction="sum"))
    return torch.stack(losses).sum()


def goodnews_generate(model: goodnews.GoodNews, batch: goodnews.Batch) -> list[list[int]]:
    """Greedy, one caption at a time, projecting the keys anew at each step."""
    captions = []
    for row in torch.arange(len(batch.captions.sorted_indices), device=model.output.bias.device):  # type: ignore[arg-type]
        words, state = [BOS], model.encode(batch, row[None])[0]
        while len(words) <= model.config.max_length and words[-1] != EOS:
            memory = model.encode(batch, row[None])[1]
            log_p, state = model.next_word(0, row.new_tensor(words[-1:]), state, memory)
            words.append(int(log_p.argmax()))
        captions.append([word for word in words[1:] if word != EOS])
    return captions


def _every_step(model: visualnews.VisualNews, words: Tensor, memory: visualnews.Memory) -> Tensor:
    """log P* (B, T, W): the whole mixed distribution, at every place of the captions."""
    B, T = words.shape
    out = model.follow(words, memory)
    assert out.switches is not None
    log_p = model.output(out.x).float().log_softmax(-1).flatten(0, 1)
    weights = [a.flatten(0, 1) for a in out.weights[: len(memory.tokens)]]
    tokens = [text.repeat_interleave(T, 0) for text in memory.tokens]
    return visualnews.mixture(log_p, out.switches.flatten(0, 1), weights, tokens).view(B, T, -1)


def visualnews_loss(model: visualnews.VisualNews, batch: TextBatch) -> Tensor:
    """Builds the distribution over the vocabulary everywhere, padding included."""
    log_p = _every_step(model, batch.caption[:, :-1], model.encode(batch)).flatten(0, 1)
    return F.nll_loss(log_p, batch.caption[:, 1:].flatten(), ignore_index=PAD, reduction="sum")


def visualnews_generate(model: visualnews.VisualNews, batch: TextBatch) -> list[list[int]]:
    """Greedy, one caption at a time. The article is encoded once, and each step runs the decoder
    over the whole caption so far, projecting its sources anew."""
    captions = []
    for row in range(len(batch.article)):
        sample, words = select(batch, slice(row, row + 1)), [BOS]
        encoded = model.encoder((sample.article, sample.entities), sample.image)
        while len(words) <= model.config.max_length and words[-1] != EOS:
            memory = model.remember(sample, encoded)
            log_p = _every_step(model, sample.caption.new_tensor([words]), memory)[0, -1]
            log_p[[PAD, BOS, UNK]] = -torch.inf
            words.append(int(log_p.argmax()))
        captions.append([word for word in words[1:] if word != EOS])
    return captions
