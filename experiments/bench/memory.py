"""Peak memory of each `paper` preset, in a training step and in validation."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import data
import goodnews
import visualnews
from experiments import plus, tell


class _Peak(TorchDispatchMode):
    """The most bytes that were in use at once, of the tensors that are made under it."""

    alive: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
    most = 0

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.alive[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.most = max(self.most, sum(self.alive.values()))
        return result


def _measure(model: Any, batch_of: Callable[[int], Any], beam: int) -> dict[str, float]:
    """Weights and Adam's two averages count in both. An untrained model writes long captions."""
    size = model.config.batch_size
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    with _Peak() as training:
        for _ in range(2):  # Adam's averages are there from the second step
            with data.autocast(data.device_of(model)):
                loss = model(batch_of(size))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    with _Peak() as validation, torch.no_grad(), data.autocast(data.device_of(model)):
        model.eval()(batch_of(size))
        model.generate(batch_of(size // beam), beam)
    return {"train": training.most / 2**30, "validation": validation.most / 2**30}


def peak_memory(corpus: data.Corpus, device: torch.device) -> dict[str, float]:
    """In GiB, from cached features, with every word of the corpus in the vocabulary."""
    figures = {}
    for module in (goodnews, visualnews, plus, tell):
        config = module.PRESETS["paper"]
        if module is tell:  # at RoBERTa-large's sizes, without downloading it
            model: Any = tell.Tell(config, tell.Fitted([""] * 50_265, 2048, 25, 1024))
        else:
            model = module.build(config, corpus)
            every = dict(
                words=corpus.lexicon, word_vectors=data.word_vectors(corpus.lexicon, corpus)
            )
            fitted = {name: every.get(name, old) for name, old in model.fitted._asdict().items()}
            model = type(model)(config, module.Fitted(**fitted))

        def batch_of(size: int, model: Any = model) -> Any:
            if not isinstance(model, tell.Tell):
                return data.one_batch(model, corpus, range(size))
            ids = torch.randint(4, 50_000, (size, 512))
            outputs = torch.zeros(size, 512, 25, 1024, dtype=torch.half)
            real = ids > 0
            batch = tell.Batch(
                torch.zeros(size, 49, 2048), ids, real, outputs, ids[:, :50], real[:, :50]
            )
            return data.to_device(batch, device)

        for kind, peak in _measure(model.to(device), batch_of, module.Decoding().beam).items():
            figures[f"{module.CAPTIONER.name}_{kind}_gib"] = peak
    return figures
