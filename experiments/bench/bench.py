"""Time both models, the metrics and preparation at the papers' sizes, on generated data.

Beside each figure stands a yardstick from the same run: the machine's own matrix-multiply rate, a
textbook way to the same result, or pycocoevalcap.

    python -m experiments.bench
    python -m experiments.bench --device cuda --graphs --features live --json
    python -m experiments.bench --only scale        # 466,000 samples; needs 1.3 GB of disk
"""

import json
import os
import random
import statistics
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import goodnews
import metrics
import visualnews
from data import (
    EOS,
    PAD,
    Captioner,
    Indices,
    Model,
    autocast,
    device_of,
    one_batch,
    similar_batches,
)
from experiments.bench import generated, textbook, timed_commands
from metrics import Argv, Fields, Parser, UserError, say
from support.app.pipeline import count_parameters
from support.corpus.prepared import Corpus
from support.corpus.web_pages import read_page
from support.training import devices, runs
from support.training.loading import Batches, spare_workers

WORDS = timed_commands.WORDS
IMAGE_DIM = 2048
CAPTION = 20
PARTS = ("goodnews", "visualnews", "metrics", "prepare", "scale", "threads", "collect")
Figures = Fields


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


@contextmanager
def _without_tf32() -> Iterator[None]:
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(precision)


def matmul_rate(device: torch.device) -> float:
    """Operations a second on large matrices, the median of nine: in bfloat16 where training uses
    it, else in float32 without TF32."""
    side = 8192 if device.type == "cuda" else 2048
    with autocast(device):
        dtype = (torch.ones(1, 1, device=device) @ torch.ones(1, 1, device=device)).dtype
    a, b, out = (torch.randn(side, side, device=device, dtype=dtype) for _ in range(3))
    with _without_tf32():
        times = [seconds(partial(torch.mm, a, b, out=out), device) for _ in range(10)]
    return 2 * side**3 / statistics.median(times[1:])


# Operations are counted for real tokens only, and for matrix products only. A multiply-add is 2
# forwards and 4 backwards, or 2 backwards where its input (an image, GloVe) needs no gradient.


def goodnews_operations(model: goodnews.GoodNews, batch: goodnews.Batch) -> float:
    assert batch.image is not None and batch.mask is not None
    B, K, C = batch.image.shape
    V, H = model.output.weight.shape
    D = len(model.fitted.component)
    M = batch.mask.sum(1)
    T = (batch.caption != PAD).sum(1) - 1
    N = int(T.sum())
    pairs = int((T * M).sum())
    trained = N * (H * V + 4 * H * (2 * H + C + D) + 2 * H * H + K * H) + pairs * H
    frozen = B * C * H * (K + 2) + int(M.sum()) * D * H + N * K * C + pairs * D
    return 6.0 * trained + 4.0 * frozen


def visualnews_operations(model: visualnews.VisualNews, batch: visualnews.Batch) -> float:
    assert batch.image is not None
    config = model.config
    B, K, C = batch.image.shape
    H = config.hidden
    ffn = 2 * H * config.feed_forward
    L, M, T = ((x != PAD).sum(1).cpu() for x in (batch.article, batch.entities, batch.caption))
    T -= 1
    query = 6 * H * H  # AoA's cost for each query
    source = 2 * H * H  # and for each key
    encoder = (L + M) * (query + source + ffn) + (L * L + M * M) * 2 * H
    encoder += 2 * (query + 2 * K * H + H * H)  # the visual gate, for each of the two texts
    decoder = T * (4 * query + source + ffn) + (L + M + K) * source
    decoder += (T * (T + 1) // 2 + T * (L + M + K)) * 2 * H
    trained = config.encoder_layers * encoder + config.decoder_layers * decoder
    total = int((trained + T * H * len(model.vocabulary)).sum())
    total += 8 * H * H * int(torch.maximum(L, M).max() + T.max())  # the position LSTMs
    return 6.0 * total + 4.0 * B * K * C * H * (1 + 2 * config.encoder_layers)


def _same(what: str, ours: Any, plain: Any) -> None:
    if not np.allclose(ours, plain, rtol=1e-3, atol=1e-6):
        raise AssertionError(f"{what} differs from its yardstick's: {ours} and {plain}")


def _kernel_seconds(work: Callable[[], object]) -> float:
    """How long a CUDA device is at work. Profiling slows the host, but not the kernels."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.self_device_time_total for event in profile.key_averages()) / 1e6


def _passes(corpus: Corpus, lengths: np.ndarray, size: int, steps: int) -> list[list[np.ndarray]]:
    """Batches to warm up on, to time and to profile, with no sample twice. Those of similar length
    differ in cost, so each pass takes them evenly from longest to shortest."""
    epoch = similar_batches(corpus.split("train"), lengths, size, (0,))
    epoch.sort(key=lambda indices: -corpus.lengths("caption")[indices].sum())
    places = np.linspace(0, len(epoch) - 1, 3 * steps).round().astype(int)
    return [[epoch[i] for i in places[first::3]] for first in range(3)]


def _training(model: Model, corpus: Corpus, steps: int, execution: runs.Execution) -> Figures:
    """Whole steps as `train` takes them: loading, forwards, backwards and the optimiser."""
    device = device_of(model)
    size = model.config.batch_size
    collate = model.collate(corpus)
    warm_up, order, profiled = _passes(corpus, collate.lengths, size, steps)
    workers = spare_workers(device, len(corpus.samples) // size)
    load = Batches(corpus, collate, device, True, workers)

    def take(network: Model, optimizer: torch.optim.Optimizer, order: list[Indices]) -> None:
        for batch in load(order, (0,)):
            with autocast(device):
                loss = network(batch) / size
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    adam = partial(torch.optim.Adam, list(model.train().parameters()), 1e-5)
    train = partial(take, runs.speed_up(model, execution), adam(fused=True))
    before = matmul_rate(device)
    train(warm_up)
    ours = seconds(partial(train, order), device)
    peak = (before + matmul_rate(device)) / 2
    busy = _kernel_seconds(partial(train, profiled)) / ours if device.type == "cuda" else None
    count: Any = (
        goodnews_operations if isinstance(model, goodnews.GoodNews) else visualnews_operations
    )
    operations = sum(count(model, batch) for batch in load(order))

    unseen = Batches(corpus, model.collate(corpus), device, True, workers)
    list(unseen(warm_up[:1]))  # to start its workers
    loading = seconds(lambda: deque(unseen(order, (0,)), maxlen=0), device)

    # The textbook trains the same model on batches as they come, with the unfused Adam.
    shuffled = np.random.default_rng(0).permutation(np.concatenate(profiled))
    first, *few = shuffled.reshape(-1, size)[: 1 + max(2, steps // 4)]
    textbook_train = partial(take, model, adam())
    textbook_train([first])
    plain = seconds(partial(textbook_train, few), device) / len(few)
    return {
        "train_batch_size": size,
        "train_seconds_per_step": ours / steps,
        "train_samples_per_second": steps * size / ours,
        "train_gflops": operations / ours / 1e9,
        "train_peak_share": operations / ours / peak,
        "train_gpu_busy_share": busy,
        "train_textbook_seconds_per_step": plain,
        "train_speedup": plain / (ours / steps),
        "load_samples_per_second": steps * size / loading,
    }


@torch.no_grad()
def _decoding(name: str, model: Model, corpus: Corpus) -> Figures:
    """Greedy captions of exactly 20 tokens, the encoder included."""
    device = device_of(model)
    model.eval().config = replace(model.config, max_length=CAPTION)
    model.output.bias[EOS] = -1e4
    model.output.weight *= 30  # random weights leave near ties, which rounding would decide
    size = 256 if device.type == "cuda" else 64
    one, few, many = (one_batch(model, corpus, range(n)) for n in (1, 4, size))
    plain = partial(getattr(textbook, f"{name}_generate"), model, few)
    with _without_tf32():
        _same(f"{name}'s captions", model.generate(few), plain())
    with autocast(device):
        model.generate(many)
        alone = statistics.median(seconds(partial(model.generate, one), device) for _ in range(3))
        batched = seconds(partial(model.generate, many), device) / size
        slow = seconds(plain, device) / 4
    return {
        "decode_seconds_per_caption": batched,
        "decode_seconds_for_one_alone": alone,
        "decode_textbook_seconds_per_caption": slow,
        "decode_speedup": slow / batched,
    }


def time_captioner(
    captioner: Captioner,
    corpus: Corpus,
    device: torch.device,
    batch_size: int,
    steps: int,
    compile: bool,
    graphs: bool = False,
) -> Figures:
    config = captioner.presets["paper"]
    config = replace(config, batch_size=batch_size or config.batch_size)
    torch.manual_seed(0)
    model = captioner.build(config, corpus)  # so few captions have few words, so give it them all
    model = type(model)(config, model.fitted._replace(words=corpus.lexicon)).to(device)
    figures: Figures = {"parameters": count_parameters(model)}
    figures |= _training(model, corpus, steps, runs.Execution(compile=compile, graphs=graphs))
    if device.type == "cuda":
        figures["train_peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        torch.cuda.reset_peak_memory_stats()
    figures |= _decoding(captioner.name, model, corpus)
    return {f"{captioner.name}_{key}": value for key, value in figures.items()}


def time_metrics(count: int = 23_000) -> Figures:
    """BLEU, ROUGE-L and CIDEr on captions of 18 ± 7 words, a third of them copied over.
    Ours is the median of three, as it is short enough for noise to matter."""
    rng = random.Random(0)
    cpu = torch.device("cpu")

    def word() -> str:
        return f"w{int(WORDS ** rng.random())}"

    rows = [[word() for _ in range(max(2, round(rng.gauss(18, 7))))] for _ in range(count)]
    references = [" ".join(row) for row in rows]
    generations = [" ".join(w if rng.random() < 1 / 3 else word() for w in row) for row in rows]
    scores: list[list[float]] = []

    def ours() -> None:
        pairs = metrics.pair_up(references, generations)
        scores.append([*metrics.bleu(pairs), metrics.rouge_l(pairs), metrics.cider(pairs)])

    figures = {"metrics_seconds": statistics.median(seconds(ours, cpu) for _ in range(3))}
    try:
        from pycocoevalcap.bleu.bleu import Bleu
        from pycocoevalcap.cider.cider import Cider
        from pycocoevalcap.rouge.rouge import Rouge
    except ImportError:
        say("The metrics have no yardstick here. Run `pip install pycocoevalcap` for one.")
        return figures
    both = [{i: [text] for i, text in enumerate(texts)} for texts in (references, generations)]

    def theirs() -> None:
        others = [scorer.compute_score(*both)[0] for scorer in (Rouge(), Cider())]
        scores.append([*Bleu(4).compute_score(*both, verbose=0)[0], *others])

    slow = seconds(theirs, cpu)
    _same("A score", *scores[-2:])
    return figures | {
        "metrics_pycocoevalcap_seconds": slow,
        "metrics_speedup": slow / figures["metrics_seconds"],
    }


def time_figures() -> Figures:
    """Reading a page of 200 captioned photos, and one of 2,000. Each is the best of three."""
    figure = '<figure><img src="{0}.jpg"><figcaption>The pier on day {0}.</figcaption></figure>'
    figures = {}
    for count in (200, 2000):
        page = f"<html><h1>Pier</h1>{''.join(map(figure.format, range(count)))}</html>"
        times = timeit.repeat(partial(read_page, page, "The benchmark's page"), number=1, repeat=3)
        figures[f"collect_{count}_seconds"] = min(times)
    return figures


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.bench", description=__doc__)
    parser.add_argument("--device", default="auto", help="(default: auto)")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS[:4], help="(default: the first four)"
    )
    parser.add_argument("--batch-size", type=int, default=0, help="(default: each paper's)")
    parser.add_argument("--steps", type=int, default=0, help="(default: 8 on a CPU, else 100)")
    parser.add_argument("--compile", action="store_true", help="train through torch.compile")
    parser.add_argument("--graphs", action="store_true", help="train through CUDA graphs")
    parser.add_argument("--features", choices=("cached", "live"), help="(default: cached)")
    parser.add_json()
    args = parser.parse_args(argv)
    if args.batch_size < 0 or args.steps < 0 or 0 < args.steps < 3:
        raise UserError("Give a --batch-size of 1 or more, and --steps of 3 or more.")
    device = devices.choose_device(args.device)
    devices.keep_freed_memory()
    steps = args.steps or (8 if device.type == "cpu" else 100)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    figures: Figures = {"data": "generated", "device": name, "cores": os.cpu_count()}
    figures |= {"torch": str(torch.__version__), "matmul_gflops": matmul_rate(device) / 1e9}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for part in args.only:
            say(f"Timing {part}")
            folder = Path(scratch, part)
            if part in ("goodnews", "visualnews"):
                captioner = goodnews.CAPTIONER if part == "goodnews" else visualnews.CAPTIONER
                size = args.batch_size or captioner.presets["paper"].batch_size
                samples = size * max(50, 3 * steps, 256 // size + 1)  # 50: similar_batches's pool
                corpus = generated.write_corpus(folder, samples, WORDS, IMAGE_DIM, held_out=0)
                if args.features == "live":
                    corpus = generated.with_photos(corpus, folder)
                figures |= time_captioner(
                    captioner, corpus, device, size, steps, args.compile, args.graphs
                )
            elif part == "metrics":
                figures |= time_metrics()
            elif part == "collect":
                figures |= time_figures()
            elif part == "threads":
                figures |= timed_commands.time_threads(folder)
            elif part == "prepare":
                figures |= timed_commands.time_prepare(folder, device)
            else:
                figures |= timed_commands.time_scale(folder, device)
    lines = [f"{key:<48}{x:{'.3f' * isinstance(x, float)}}" for key, x in figures.items() if x]
    print(json.dumps(figures) if args.json else "\n".join(lines))
