"""Every model's commands on a pretend CUDA device, which is the CPU with a GPU's rules.

A tensor is on it if its storage is marked. It reports `cuda`, cannot become a NumPy array, and
cannot meet a CPU tensor in an operation. Kernels, precision, memory and speed are still the CPU's.
"""

import contextlib
from pathlib import Path
from weakref import WeakSet

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import data
import goodnews
import visualnews
from experiments import baselines, plus, tell
from support.base.resnets import load_resnet
from support.tests.helpers import (
    TINY,
    demo_corpus,
    edited,
    in_scratch_folder,  # noqa: F401
    needs_hub,
    patch_everywhere,
    run_json,
)

CUDA, CPU = torch.device("cuda:0"), torch.device("cpu")
MAY_MIX = "copy_ _has_compatible_shallow_copy_type __set__".split()


class PretendCuda(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.marked = WeakSet()

    def holds(self, x):
        return isinstance(x, Tensor) and x.untyped_storage() in self.marked

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "__get__" and function.__self__ is Tensor.device:
            return CUDA if self.holds(args[0]) else function(*args)
        if name in MAY_MIX or name == "_parse_to":
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        named = [x.type for x in leaves if isinstance(x, torch.device)] + ["cpu"] * (name == "cpu")
        there = [self.holds(x) for x in leaves if isinstance(x, Tensor)]
        here = [x for x in leaves if isinstance(x, Tensor) and x.ndim and not self.holds(x)]
        if name in ("__getitem__", "__setitem__") and there[0]:  # CPU indices are allowed
            here = [x for x in here if name == "__setitem__" and x is args[2]]
        if any(there) and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if any(there) and here and name != "to":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        args, kwargs = tree_map_only(
            torch.device, lambda x: CPU if x == CUDA else x, (args, kwargs)
        )
        result = function(*args, **kwargs)
        on_gpu = "cuda" in named if named else any(there)
        if name in ("to", "cpu") and on_gpu != there[0]:
            result = result.clone()
        for x in tree_leaves(result) if on_gpu else ():
            if isinstance(x, Tensor):
                self.marked.add(x.untyped_storage())
        return result


def unpinned(*dataset, **options):
    return torch.utils.data.DataLoader(*dataset, **options | {"pin_memory": False})


@pytest.fixture
def cuda(monkeypatch):
    demo_corpus()
    chosen = lambda name="auto": CPU if name == "cpu" else CUDA  # noqa: E731
    patch_everywhere(monkeypatch, "pick_device", chosen)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "pretend")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 0))  # with no autocast
    monkeypatch.setattr(data, "full_precision", lambda _: contextlib.nullcontext())
    patch_everywhere(monkeypatch, "DataLoader", unpinned)
    for kind in (torch.optim.Adam, torch.optim.AdamW):  # whose step is PyTorch's own business
        monkeypatch.setattr(kind, "step", lambda _: None)
    with PretendCuda():
        yield
    load_resnet.cache_clear()
    tell.roberta._network.cache_clear()


MODELS = {
    "goodnews": (goodnews, [], []),
    "visualnews": (visualnews, [], []),
    "plus": (plus, [], ["--photo-match", "--self-critical-after", 0, "--features", "live"]),
    "tell": (tell, [], ["--article-length", 16]),
    **{name: (baselines, ["--model", name], []) for name in [*baselines.CAPTIONERS, "closest"]},
}


def train(capsys, module, model=(), more=()):
    tiny = [*TINY, "--max-length", 5] if module is not tell else [*TINY[:4], "--max-length", 5]
    tiny = [] if "closest" in model else tiny
    flags = "--data", demo_corpus().folder, *tiny, "--epochs", 1, *more
    return run_json(capsys, module, "train", *model, *flags)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_evaluates_and_captions_there(capsys, cuda, name):
    module, model, more = MODELS[name]
    if module is tell:
        needs_hub(tell.PRESETS["demo"].roberta)
    assert train(capsys, module, model, more)["n"] == 6
    beam = [] if name == "closest" else ["--beam", 2]
    assert run_json(capsys, module, "eval", *model, *beam)["n"] == 6
    Path("story.txt").write_text("The nurse Ana Ruiz sailed a boat in Oslo. It rained.")
    one = "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    page = [] if module in (plus, tell) else ["--explain", "page.html"]
    assert "caption" in run_json(capsys, module, "caption", *model, *one, *page)


def test_it_catches_a_tensor_made_on_the_wrong_device(capsys, cuda):
    wrong = edited(visualnews, ("dtype=torch.bool, device=x.device)", "dtype=torch.bool)"))
    with pytest.raises(RuntimeError, match="same device, in masked_fill"):
        train(capsys, wrong)
    with pytest.raises(TypeError, match="numpy"):
        torch.ones(2, device=CUDA).numpy()
