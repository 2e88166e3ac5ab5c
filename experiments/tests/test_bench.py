"""The benchmark counts rightly. Nothing here is timed."""

from functools import partial

from torch.utils.flop_counter import FlopCounterMode

from experiments import bench
from support.tests.helpers import both_models


@both_models
def test_the_figures_follow_from_the_time_and_the_operations(paper, monkeypatch):
    small = partial(bench.generated_corpus, words=300, image_dim=24)
    monkeypatch.setattr(bench, "generated_corpus", small)
    monkeypatch.setattr(bench, "seconds", lambda work, _: work() or 6)
    monkeypatch.setattr(bench, "matmul_rate", lambda _: 200)
    monkeypatch.setattr(
        FlopCounterMode, "get_total_flops", lambda counter: 600 * bool(counter.flop_counts)
    )
    figures = bench.measure(paper.Config(hidden=8, batch_size=1), "cpu", steps=2, compile=False)
    del figures["train_peak_gib"]
    expected = dict(seconds_per_step=3, samples_per_second=1 / 3, peak_share=0.5)
    assert figures == {f"train_{key}": value for key, value in expected.items()}
