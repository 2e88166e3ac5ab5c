"""Decoding with nothing kept between steps, for the benchmark to time ours against."""

import torch

import goodnews
import visualnews
from data import BOS, EOS, PAD, UNK
from support.training.beam import select


def goodnews_generate(model: goodnews.GoodNews, batch: goodnews.Batch) -> list[list[int]]:
    """Greedy, one caption at a time, projecting the keys anew at each step."""
    captions = []
    for row in range(len(batch.caption)):
        sample = select(batch, slice(row, row + 1))
        state, _ = model.start(sample)
        words = [BOS]
        while len(words) <= model.config.max_length and words[-1] != EOS:
            _, memory = model.start(sample)
            log_p, state = model.next_word(0, batch.caption.new_tensor(words[-1:]), state, memory)
            words.append(int(log_p.argmax()))
        captions.append([word for word in words[1:] if word != EOS])
    return captions


def visualnews_generate(model: visualnews.VisualNews, batch: visualnews.Batch) -> list[list[int]]:
    """Greedy, one caption at a time. The article is encoded once, and each step runs the decoder
    over the whole caption so far, projecting its sources anew."""
    captions = []
    for row in range(len(batch.article)):
        sample = select(batch, slice(row, row + 1))
        encoded = model.encoder((sample.article, sample.entities), sample.image)
        words = [BOS]
        while len(words) <= model.config.max_length and words[-1] != EOS:
            memory = model.remember(sample, encoded)
            out = model.follow(batch.caption.new_tensor([words]), memory)
            log_p = model.log_probabilities(out, memory)[0, -1]
            log_p[[PAD, BOS, UNK]] = -torch.inf
            words.append(int(log_p.argmax()))
        captions.append([word for word in words[1:] if word != EOS])
    return captions
