"""Validation needs no more memory than training. To see the `paper` presets' figures, in GiB:

BATCHES=paper python -m pytest -s experiments/tests/test_memory.py
"""

import os
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import data
import goodnews
import visualnews
from experiments import bench, plus, tell

FULL = os.environ.get("BATCHES") == "paper"  # which takes minutes; otherwise the layers are narrow
WORDS = 35_000 if FULL else 2000


class Peak(TorchDispatchMode):
    """The most GiB that were in use at once, counting every tensor that an operation returned."""

    def __init__(self, alive):
        super().__init__()
        self.alive, self.most = alive, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.most = max(self.most, sum(self.alive.values()) / 2**30)
        return result


def tell_batch(samples):
    """With RoBERTa-large's outputs cached, so that it need not be downloaded."""
    size, length = len(samples), 512 if FULL else 50
    ids = torch.randint(4, 50_000, (size, length))
    outputs = torch.zeros(size, length, 25, 1024, dtype=torch.half)
    caption = ids[:, :50]
    return tell.Batch(torch.zeros(size, 49, 2048), ids, ids > 0, outputs, caption, caption > 0)


@pytest.mark.slow
@pytest.mark.parametrize("module", [goodnews, visualnews, plus, tell], ids=lambda m: m.__name__)
def test_validation_needs_no_more_memory_than_training(module):
    config = module.PRESETS["paper"]
    config = config if FULL else replace(config, hidden=32, batch_size=6, max_length=31)
    corpus = bench.generated_corpus(128, WORDS)
    corpus.record = lambda index: {"caption": corpus.spelt(index, "caption")}
    if module is tell:
        model = tell.Tell(config, tell.Fitted([""] * 50_265, 2048, 25, 1024))
        batch_of = tell_batch
    else:  # with every word in the vocabulary
        every = dict(words=corpus.lexicon, word_vectors=data.word_vectors(corpus.lexicon, corpus))
        model = module.build(config, corpus)
        fitted = {name: every.get(name, old) for name, old in model.fitted._asdict().items()}
        model = type(model)(config, module.Fitted(**fitted))
        batch_of = partial(data.one_batch, model, corpus)
    longest = np.argsort(-corpus.lengths("caption"))[: config.batch_size]
    beam = module.Decoding().beam
    with pytest.MonkeyPatch.context() as patch:  # the samples that validation would decode at once
        patch.setattr(corpus, "loader", lambda groups: groups)
        decoded, _ = next(data.eval_batches(model, corpus, corpus.split("all"), beam))

    alive = WeakKeyDictionary()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with Peak(alive) as training:
        for parameter in model.parameters():  # a step of zeros, to make Adam's two averages
            parameter.grad = torch.zeros_like(parameter.detach())
        optimizer.step()
        optimizer.zero_grad()
        model(batch_of(longest)).backward()
        optimizer.zero_grad()
    with Peak(alive) as validation, torch.no_grad():
        model.eval()(batch_of(longest))
        model.generate(batch_of(decoded), beam)  # untrained, it writes captions of full length
    print(f"\n{module.__name__}: training {training.most:.2f}, validation {validation.most:.2f}")
    assert 0 < validation.most <= training.most
