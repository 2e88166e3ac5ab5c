"""Time a training step of each paper's model, at the paper's size and on generated data.

    python -m experiments.bench
    python -m experiments.bench --compile --json      # also times torch.compile

`train_peak_share` is the FLOPs per second of the step's matrix products, as a share of those at
which the same device multiplies large matrices. This needs no spaCy and no download.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import data  # first, as it sets how PyTorch's threads wait

# isort: split
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import goodnews
import visualnews
from support.base.aliases import Argv, Fields, Numbers
from support.base.devices import compile_for_training, keep_freed_memory, pick_device
from support.base.flags import Parser
from support.base.messages import UserError, run_command, say


def generated_corpus(size: int, words: int = 35_000, image_dim: int = 2048) -> data.Corpus:
    """Random text with GoodNews's proportions: articles of 500 ± 150 tokens, sentences of about 24,
    and captions of 16 ± 7. Words follow Zipf's law, and one token in eight is an entity."""
    rng = np.random.default_rng(0)
    lengths = rng.normal([500, 16], [150, 7], (size, 2)).round().clip([50, 2], [2000, 31])
    ends = np.cumsum([0, *lengths.flatten()]).astype(int)  # each article, and then its caption
    spans = np.stack([ends[:-1], ends[1:]], 1)
    samples = np.zeros(size, data.SAMPLE)
    samples["article"] = spans[0::2]
    samples["caption"] = spans[1::2]
    record = b'{"caption": ""}'
    samples["record"] = 0, len(record)
    tokens = np.zeros(ends[-1], data.TOKEN)
    tokens["word"] = (words + 1.0) ** rng.random(len(tokens)) - 1
    tokens["tag"] = tokens["entity"] = rng.random(len(tokens)) < 1 / 8
    tokens["sentence"] = rng.random(len(tokens)) < 1 / 24
    tokens["sentence"][ends[:-1]] = True
    parts: Any = {"resnet": "random", "image_dim": image_dim}
    return data.Corpus(
        lexicon=[f"w{number}" for number in range(words)],
        vectors=rng.standard_normal((words, 300), np.float32),
        tokens=tokens,
        samples=samples,
        records=np.frombuffer(record, np.uint8),
        parts=parts,
        info={"name": "generated", "synthetic": True},
        features=rng.random((64, 49, image_dim)).astype(np.float16),
        image_of=np.arange(size) % 64,  # the samples share a few images, to save memory
    )


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = getattr(torch, device.type).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def matmul_rate(device: torch.device) -> float:
    """Operations a second on large matrices in training's precision: the median of nine tries."""
    side = 8192 if device.type == "cuda" else 2048
    with data.autocast(device):
        x = torch.randn(side, side, device=device) @ torch.randn(side, side, device=device)
    return 2 * side**3 / float(np.median([seconds(lambda: x @ x, device) for _ in range(9)]))


def peak_gib(device: torch.device) -> float:
    """Of the tensors on CUDA, or else of the whole process. Windows does not tell."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "win32":
        return 0.0
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


def measure(config: Any, device_name: str, steps: int, compile: bool) -> Numbers:
    """Whole steps as `train` takes them, loading included, after as many steps of warming up."""
    is_goodnews = isinstance(config, goodnews.Config)
    paper: Any = goodnews if is_goodnews else visualnews
    device = pick_device(device_name)
    keep_freed_memory()
    size = config.batch_size
    corpus = generated_corpus(size * max(50, 2 * steps))
    fitted = paper.fit(config, corpus)._replace(words=corpus.lexicon)  # a full-size vocabulary
    model = paper.restore(config, fitted._asdict()).to(device)
    lengths = corpus.lengths("caption")
    if not is_goodnews:  # as in visualnews.train
        lengths = corpus.lengths("article").clip(max=config.article_length) + lengths / 10_000
    epoch = data.similar_batches(corpus.split("train"), lengths, size, (0,))
    # Batches differ in cost, so we take them evenly from the cheapest to the dearest.
    epoch.sort(key=lambda indices: corpus.lengths("caption")[indices].sum())
    places = np.linspace(0, len(epoch) - 1, 2 * steps + 1).astype(int)
    warm_up, timed = ([epoch[i] for i in places[first::2]] for first in (0, 1))
    loader = data.loader_for(model, corpus)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)

    def train(batches: list[data.Indices]) -> None:
        for batch in loader(batches):
            with data.autocast(device):
                loss = model(batch) / size
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    method = "advance" if is_goodnews else "forward"
    if compile:
        compile_for_training(model, method)
    train(warm_up)
    taken = seconds(lambda: train(timed), device)
    memory = peak_gib(device)
    vars(model).pop(method, None)  # the compiled method would hide its operations
    with FlopCounterMode(display=False) as counter:
        train(timed)
    return {
        "train_seconds_per_step": taken / steps,
        "train_samples_per_second": steps * size / taken,
        "train_peak_share": counter.get_total_flops() / taken / matmul_rate(device),
        "train_peak_gib": memory,
    }


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.bench", description=__doc__)
    parser.add_argument("--device", default="auto", help="(default: auto)")
    parser.add_argument("--steps", type=int, default=0, help="(default: 8 on a CPU, else 100)")
    parser.add_switch("--compile", help="also time each model through torch.compile")
    parser.add_json()
    args = parser.parse_args(argv)
    if args.steps < 0:
        raise UserError(f"--steps is {args.steps}. Give a number of 1 or more.")
    device = pick_device(args.device)
    steps = args.steps or (8 if device.type == "cpu" else 100)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    figures: Fields = {"device": name, "threads": torch.get_num_threads()}
    for captioner in (goodnews.CAPTIONER, visualnews.CAPTIONER):
        for compile in (False, True) if args.compile else (False,):
            label = captioner.name + "_compiled" * compile
            say(f"Timing {label}")
            # Each has a new process, so that the peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                job = pool.submit(measure, captioner.presets["paper"], args.device, steps, compile)
            figures |= {f"{label}_{key}": round(value, 4) for key, value in job.result().items()}
    lines = [f"{key:<48}{value}" for key, value in figures.items()]
    print(json.dumps(figures) if args.json else "\n".join(lines))


if __name__ == "__main__":
    run_command(main)
