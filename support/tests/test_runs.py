"""The commands, and runs that survive whatever happens to them."""

import errno
import http.server
import json
import os
import pickle
import random
import shutil
import signal
import sys
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import data
import goodnews
import metrics
import training
import visualnews
from data import prepare
from support.base.files import locked
from support.base.messages import UserError, quoted
from support.base.resnets import fetch_resnet
from support.reading.shards import read_shard
from support.runs.checkpoints import read_checkpoint, save_checkpoint
from support.runs.evaluating import write_captions
from support.runs.jobs import decoding_for
from support.showing.curves import draw_curves
from support.tests.helpers import (
    SMALL_IMAGES,
    TINY,
    both_models,
    demo_corpus,
    demo_source,
    edited,
    finish,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
    start,
    text_corpus,
    train_arguments,
    trained,
    weights,
    write_rows,
)

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


DRAW_CURVES = draw_curves


def assert_same_weights(a, b):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(a, name), weights(b, name), rtol=0, atol=0)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)


def progress(path):
    return torch.load(path, weights_only=True)["progress"]


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


# ---- The commands ---------------------------------------------------------------------------


@both_models
def test_train_prints_scores_and_eval_finds_the_latest_run(capsys, paper):
    arguments = ["train", "--data", demo_corpus().folder, *TINY, "--epochs", 1]
    run(paper, *arguments)
    printed = capsys.readouterr().out
    assert "(synthetic)" in printed and "CIDEr" in printed and printed.count("reference ") == 3
    [folder] = Path("runs").glob(f"{paper.__name__}-*")
    before = snapshot(folder)
    scores = run_json(capsys, paper, *arguments)  # finished: it only prints
    assert snapshot(folder) == before
    assert (
        scores
        == run_json(capsys, paper, "eval")
        == run_json(capsys, metrics, folder / "test.jsonl")
    )
    assert run_json(capsys, paper, "eval", "--split", "train", "--beam", 2, "--cased")["n"] == 48


@both_models
@pytest.mark.slow
def test_caption_needs_only_the_run_folder_and_matches_evaluation(capsys, paper):
    shutil.copytree(demo_source(), "source")
    corpus = prepare("source", "prepared", **SMALL_IMAGES)
    run(paper, *train_arguments("run", "--data", "prepared"))
    [expected] = paper.predict(paper.load("run"), corpus, np.array([2]))
    Path("story.txt").write_text(data.spell(corpus.text(2, "article"), corpus.lexicon))
    shutil.copy(corpus.record(2)["image"], "photo.jpg")
    del corpus
    for old, new in (("run", "moved"), ("prepared", "gone"), ("source", "gone too")):
        Path(old).rename(new)
    result = run_json(
        capsys, paper, "caption", "--run", "moved", "--image", "photo.jpg", "--article", "story.txt"
    )
    assert result == {
        "caption": expected.caption,
        "template": expected.template,
        "entities": expected.entities,
    }
    assert "Give --data" in refusal(capsys, paper, "eval", "--run", "moved")


@pytest.mark.slow
def test_a_prepared_folder_trains_and_evaluates_without_spacy_or_matplotlib():
    script = (
        "import sys; sys.modules['spacy'] = sys.modules['matplotlib'] = None;"
        "import goodnews, visualnews; goodnews.main(); visualnews.main([*sys.argv[1:], '--out=b'])"
    )
    out, err = finish(start("-c", script, *train_arguments("run", "--json", epochs=1)))
    both = [json.loads(line) for line in out.splitlines()]
    assert [("cider" in scores, "ne_recall" in scores) for scores in both] == [(True, False)] * 2
    assert "Entity scores are left out: spaCy is not installed" in err


@pytest.mark.slow
def test_a_run_draws_its_curves(monkeypatch):
    needs("matplotlib")
    monkeypatch.setattr(training, "draw_curves", DRAW_CURVES)
    run(goodnews, *train_arguments("run", "--train-size", 8, epochs=1))
    assert Image.open("run/curves.png").size == (1200, 320)  # the two losses and CIDEr


def test_shuffling_gives_every_sample_another_image_of_its_split():
    test = demo_corpus().split("test")
    image_of = demo_corpus().with_shuffled_images(test).image_of[test]
    assert sorted(image_of) == sorted(test) and (image_of != test).all()


@pytest.mark.slow
def test_the_paper_preset_on_a_cpu_gives_its_time_and_names_the_preset_that_suits(capsys):
    run(goodnews, "train", "--data", demo_corpus().folder, "--epochs", 1, "--device", "cpu")
    lines = capsys.readouterr().err.splitlines()
    assert "--preset small" in lines[2] and any("An epoch will take" in line for line in lines[:6])


@pytest.mark.slow
def test_stats_match_a_worked_example(capsys):
    corpus = text_corpus(
        ("Albert Einstein lived in Paris. It rained.", "Albert Einstein in Berlin.")
    )
    stats = run_json(capsys, data, "stats", "--data", corpus.folder)
    assert (stats["caption_length"], stats["article_length"]) == (4, 7)
    assert (stats["caption_words_in_entities"], stats["article_sentences_with_entities"]) == (
        75,
        50,
    )
    assert stats["caption_entities_in_article"] == 50


def test_the_demo_comes_from_its_seed_and_tests_on_unseen_names(capsys):
    run(data, "demo", "again", "--size", 60)
    name = "captioning_dataset.json"
    assert Path("again", name).read_bytes() == (demo_source() / name).read_bytes()
    assert "not empty" in refusal(capsys, data, "demo", "again")
    corpus = demo_corpus()

    def people(split):
        found = (
            data.entities(corpus.text(i, "article"), corpus.lexicon) for i in corpus.split(split)
        )
        return {e.text for entities in found for e in entities if e.tag == "PERSON"}

    assert people("test") and not people("test") & people("train")


# ---- Resuming -------------------------------------------------------------------------------


@both_models
@pytest.mark.slow
def test_more_epochs_go_on_to_the_weights_of_an_unbroken_run(paper):
    run(paper, *train_arguments("run", epochs=1))
    run(paper, *train_arguments("run"))
    assert_same_weights("run", trained(paper))


@pytest.mark.slow
def test_training_stops_when_validation_cider_stops_rising(monkeypatch):
    scores = iter([0.1, 0.3, 0.2, 0.25, 0.9])
    monkeypatch.setattr(metrics, "cider", lambda _: next(scores))
    run(visualnews, *train_arguments("run", "--patience", 2, epochs=9))
    assert len(json.loads(Path("run/history.json").read_text())) == 4
    assert len(progress("run/best.pt")["history"]) == 2


@pytest.mark.parametrize("paper, kind", [(goodnews, signal.SIGINT), (visualnews, signal.SIGTERM)])
def test_a_signal_saves_part_way_and_the_same_command_goes_on(monkeypatch, paper, kind):
    record, unbroken = training.Run.record, trained(paper)

    def record_and_signal(self, loss):
        if self.step == 8:
            signal.raise_signal(kind)
        return record(self, loss)

    monkeypatch.setattr(training.Run, "record", record_and_signal)
    with pytest.raises(SystemExit) as stopped:
        run(paper, *train_arguments("run"))
    assert stopped.value.code == 128 + kind
    assert progress("run/last.pt")["batch"] == 3
    run(paper, *train_arguments("run"))
    assert_same_weights("run", unbroken)


@pytest.mark.slow
def test_ctrl_c_during_validation_saves_the_epochs_steps(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt  # a test that runs in the background ignores the signal itself

    unbroken = trained(goodnews)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(metrics, "cider", interrupt)
        run(goodnews, *train_arguments("run"))
    assert stopped.value.code == 130 and progress("run/last.pt")["batch"] == 6
    run(goodnews, *train_arguments("run"))
    assert_same_weights("run", unbroken)


@both_models
@pytest.mark.slow
def test_learn_and_evaluate_are_the_commands_from_python(capsys, paper):
    settings = dict(preset="demo", hidden=16, min_count=2, batch_size=8, epochs=2, device="cpu")
    model = paper.learn(demo_corpus().folder, out="run", **settings)
    assert_same_weights("run", trained(paper))
    expected = run_json(capsys, paper, "eval", "--split", "val", "--beam", 2, "--shuffle-images")
    assert paper.evaluate(model, split="val", beam=2, shuffle_images=True) == expected
    with pytest.raises(UserError, match="no setting epoch\\."):
        paper.learn(epoch=2)


@pytest.mark.slow
def test_clip_limits_the_gradient_that_the_optimiser_sees(monkeypatch):
    norms = []

    def step(optimizer):
        gradients = [p.grad.flatten() for p in optimizer.param_groups[0]["params"]]
        norms.append(torch.cat(gradients).norm().item())

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    run(visualnews, *train_arguments("run", "--clip", 0.5, "--hold-switches", 0, epochs=1))
    assert norms == pytest.approx([0.5] * 6, abs=1e-3)


SPAWNING = """
import multiprocessing, os, sys, time, goodnews, training

def record(self, loss):
    if self.step == 1:
        os.killpg(0, int(sys.argv[1]))  # as a terminal or `timeout` does
        time.sleep(0.5)
    return loss

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    training.Run.record = record
    training.metrics.run_command(lambda: goodnews.main([*sys.argv[2:], "--workers", "1"]))
"""


@posix_only
@pytest.mark.slow
def test_a_signal_to_spawned_loaders_too_saves_the_run():
    kind = signal.SIGTERM
    Path("script.py").write_text(SPAWNING)
    process = start("script.py", int(kind), *train_arguments("run"), start_new_session=True)
    _, err = finish(process, 128 + kind)
    assert "Traceback" not in err
    assert progress("run/last.pt")["batch"] == 2


@posix_only
@pytest.mark.slow
def test_killing_train_at_random_moments_loses_nothing():
    paper = visualnews

    def arguments(out):
        return train_arguments(out, "--checkpoint-every", 0, "--dropout", 0.1, epochs=6)

    run(paper, *arguments("unbroken"))
    duration = sum(
        epoch["seconds"] for epoch in json.loads(Path("unbroken/history.json").read_text())
    )
    rng = random.Random(0)
    for attempt in map(str, range(2)):
        process = start(paper.__file__, *arguments(attempt))
        wait_for(Path(attempt, "last.pt").exists, process)
        time.sleep(rng.uniform(0, duration / 3))  # well before it ends, even if it is now faster
        process.kill()
        finish(process, -signal.SIGKILL)
        run(paper, *arguments(attempt))
        assert_same_weights(attempt, "unbroken")
        assert not list(Path(attempt).glob(".*.tmp"))


@posix_only
@pytest.mark.slow
def test_killing_prepare_keeps_its_finished_shards():
    rows = [
        {"caption": f"Day {n}", "article": f"Ann Lee left Rome on day {n}. " * 6}
        for n in range(1100)
    ]
    arguments = "prepare", write_rows("a.jsonl", rows), "--out", "out"
    process = start(data.__file__, *arguments, env={"OMP_NUM_THREADS": "2"})
    wait_for(lambda: any(Path(".out.partial").glob("shards/*.npz")), process)
    process.kill()
    finish(process, -signal.SIGKILL)  # this returns only once the workers have gone too
    assert not Path("out").exists()
    kept = {
        path.name: path.stat().st_mtime_ns for path in Path(".out.partial").glob("shards/*.npz")
    }
    read, reused = read_shard, {}

    def look_then_read(path):
        reused[path.name] = path.stat().st_mtime_ns
        return read(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "read_shard", look_then_read)
        corpus = prepare("a.jsonl", "out")
    assert kept.items() < reused.items()
    assert [data.spell(corpus.text(n, "article"), corpus.lexicon) for n in range(1100)] == [
        row["article"].strip() for row in rows
    ]


def test_image_features_go_on_from_where_they_stopped(monkeypatch):
    whole, compute, batches = demo_corpus(), data.image_features, []
    shutil.copytree(whole.folder, "copy")
    Path("copy/features.npy").rename("copy/features.partial")
    os.truncate("copy/features.partial", whole.features[:40].nbytes + 7)
    monkeypatch.setattr(
        data, "image_features", lambda x, name: batches.append(len(x)) or compute(x, name)
    )
    assert np.array_equal(prepare("copy").features, whole.features)
    assert batches == [60 - 32]


# ---- Accidents ------------------------------------------------------------------------------


@posix_only
@pytest.mark.slow
def test_a_full_disk_leaves_the_last_good_checkpoint():
    paper = goodnews
    shutil.copytree(trained(paper), "run")
    script = (
        f"import resource, {paper.__name__} as m;"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); m.CAPTIONER.command()"
    )
    _, err = finish(start("-c", script, *train_arguments("run", epochs=3)), 2)
    assert "Free some space" in err and "Traceback" not in err
    assert snapshot("run") == snapshot(trained(paper))


def test_a_full_disk_during_prepare_leaves_no_half_folder(capsys, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    source = write_rows("a.jsonl", [{"caption": "c", "article": "a"}])
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refusal(capsys, data, "prepare", source, "--out", "out")
    assert not Path("out").exists()
    assert run_json(capsys, data, "prepare", source, "--out", "out")["kept"] == 1


def test_features_that_would_not_fit_are_refused_first(capsys, monkeypatch):
    shutil.copytree(demo_corpus().folder, "copy", ignore=shutil.ignore_patterns("features.npy"))
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "--features live" in refusal(capsys, data, "prepare", "copy")


@pytest.mark.slow
def test_half_a_download_is_never_kept(monkeypatch):
    whole = fetch_resnet("resnet18").read_bytes()

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(whole)))
            self.end_headers()
            self.wfile.write(whole if self.path == "/whole" else whole[: len(whole) // 2])

    monkeypatch.setenv("NEWS_CAPTIONING_MODELS", "models")
    monkeypatch.setenv("TORCH_HOME", "torch")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        paths = {"download.pytorch.org": "half", "huggingface.co": "half"}
        download = torch.hub.download_url_to_file

        def from_our_server(address, *rest, **options):
            path = paths[address.split("/")[2]]
            download(f"http://127.0.0.1:{server.server_port}/{path}", *rest, **options)

        monkeypatch.setattr(torch.hub, "download_url_to_file", from_our_server)
        try:
            with pytest.raises(UserError, match="damaged.*curl"):
                fetch_resnet("resnet34")
            assert not list(Path("models").glob("resnet34*"))
            paths["huggingface.co"] = "whole"
            assert fetch_resnet("resnet34").read_bytes() == whole
        finally:
            server.shutdown()


def test_spacys_pipeline_is_fetched_without_pip_or_the_cure_is_given(capfd, monkeypatch):
    monkeypatch.setenv("NEWS_CAPTIONING_MODELS", "models")
    monkeypatch.setattr(metrics, "_WHEEL", Path("site").resolve().as_uri() + "/{0}.zip")
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="python -m spacy download en_tiny"):
        metrics.load_spacy("en_tiny")
    assert not Path("models/en_tiny").exists()
    spacy = needs("spacy")
    Path("wheel/en_tiny").mkdir(parents=True)
    spacy.blank("en").to_disk("wheel/en_tiny/en_tiny-1")
    shutil.make_archive(f"site/en_tiny-{spacy.__version__.rpartition('.')[0]}.0", "zip", "wheel")
    capfd.readouterr()
    assert len(metrics.load_spacy("en_tiny")("Ann sailed")) == 2
    assert capfd.readouterr() == ("", "Fetching spaCy's en_tiny\n")


@pytest.mark.parametrize("paper, damage", [(goodnews, "cut"), (visualnews, "flipped")])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_refused_and_the_other_still_serves(capsys, paper, damage):
    shutil.copytree(trained(paper), "run")
    content = bytearray(Path("run/last.pt").read_bytes())
    content[content.index(weights("run")["output.weight"].numpy().tobytes()) + 9] ^= 1
    Path("run/last.pt").write_bytes(content[:5000] if damage == "cut" else content)
    assert "last.pt is damaged" in refusal(capsys, paper, *train_arguments("run"))
    Path("run/last.pt").unlink()
    run(paper, *train_arguments("run"))
    torch.testing.assert_close(weights("run", "best.pt"), weights(trained(paper), "best.pt"))


@pytest.mark.parametrize(
    "name", ["corpus.json", "lexicon.json", "tokens.npy", "records.jsonl", "features.npy"]
)
def test_a_damaged_prepared_folder_is_refused(capsys, name):
    shutil.copytree(demo_corpus().folder, "copy")
    os.truncate(f"copy/{name}", 200)
    assert f"{name} is missing or damaged" in refusal(capsys, goodnews, "train", "--data", "copy")


@both_models
def test_a_loss_that_is_not_finite_stops_before_any_checkpoint_is_overwritten(
    capsys, monkeypatch, paper
):
    shutil.copytree(trained(paper), "run")
    monkeypatch.setattr(paper, "learning_rate", lambda *_: float("inf"))
    for every in (0, 300):
        assert "not finite" in refusal(
            capsys, paper, *train_arguments("run", "--checkpoint-every", every, epochs=3)
        )
        assert snapshot("run") == snapshot(trained(paper))


def test_a_second_process_is_kept_out_of_a_run(capsys):
    with locked(Path("run")):
        assert "in use by another process" in refusal(capsys, goodnews, *train_arguments("run"))
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_processes_prepare_one_cache_once():
    source = write_rows("a.jsonl", [{"caption": "Both at once", "article": "It rained."}])
    both = [start(data.__file__, "prepare", source, "--json") for _ in range(2)]
    (first, a), (second, b) = map(finish, both)
    assert first == second and (a + b).count("Preparing") == 1
    assert prepare(json.loads(first)["out"]).record(0)["caption"] == "Both at once"


@pytest.mark.slow
def test_a_changed_source_is_never_served_from_the_cache(capsys):
    shutil.copytree(demo_source(), "demo")
    how = SMALL_IMAGES | dict(limit=3)
    folders = [prepare("demo", **how).folder for _ in range(2)]
    prepare("demo", "out", **how)
    for name, old, new in [
        ("captioning_dataset.json", b" for ", b" FOR "),
        ("images/story00001_0.jpg", b"JFIF\0\1\1", b"JFIF\0\1\2"),
    ]:
        path = Path("demo", name)
        before = path.stat()
        path.write_bytes(path.read_bytes().replace(old, new))  # the same size and the same time
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        folders.append(prepare("demo", **how).folder)
    folders.append(prepare("demo", **how | dict(image_size=96)).folder)
    assert folders[0] == folders[1] and len(set(folders)) == 4
    with pytest.raises(UserError, match="prepared from other data"):
        prepare("demo", "out", **how)


# ---- Things that do not belong together -----------------------------------------------------


@both_models
def test_other_settings_or_a_strangers_folder_are_never_overwritten(capsys, paper):
    before = snapshot(trained(paper))
    message = refusal(capsys, paper, *train_arguments(trained(paper), "--seed", 5, "--no-image"))
    assert "--seed was 0, now 5" in message and "--image was True, now False" in message
    other = demo_corpus(30, 1).folder
    assert "--data was" in refusal(capsys, paper, *train_arguments(trained(paper), "--data", other))
    assert snapshot(trained(paper)) == before
    Path("mine").mkdir(), Path("mine/notes.txt").write_text("mine")
    assert "no run folder" in refusal(capsys, paper, *train_arguments("mine"))
    assert "no prepared folder" in refusal(
        capsys,
        data,
        "prepare",
        write_rows("a.jsonl", [{"caption": "c", "article": "a"}]),
        "--out",
        "mine",
    )
    assert snapshot("mine") == {"notes.txt": b"mine"}


@both_models
@pytest.mark.slow
def test_a_checkpoint_brings_its_own_vocabulary_to_another_corpus(capsys, paper):
    articles = json.loads((demo_source() / "captioning_dataset.json").read_text())
    backwards = dict(reversed(list(articles.items())[:20]))  # so that its lexicon differs
    shutil.copytree(demo_source(), "other")
    Path("other/captioning_dataset.json").write_text(json.dumps(backwards))
    model, other = paper.load(trained(paper)), prepare("other", **SMALL_IMAGES)
    assert other.lexicon[:20] != demo_corpus().lexicon[:20]
    assert paper.predict(model, other, np.arange(20))[::-1] == paper.predict(
        model, demo_corpus(), np.arange(20)
    )
    assert run_json(capsys, paper, "eval", "--run", trained(paper), "--data", "other")["n"] == 2


@both_models
@pytest.mark.slow
def test_features_from_another_resnet_are_refused_by_name(capsys, paper):
    state = torch.load(fetch_resnet("resnet18"), weights_only=True)
    state["layer4.1.bn2.bias"] += 1
    torch.save(state, "tuned.pt")
    other = prepare(demo_source(), "other", resnet="tuned.pt", image_size=64, limit=3)
    message = refusal(capsys, paper, "eval", "--run", trained(paper), "--data", other.folder)
    assert "from resnet18" in message and "tuned.pt" in message
    text_only = text_corpus(("a", "b", "test")).folder
    assert "has none" in refusal(
        capsys, paper, "eval", "--run", trained(paper), "--data", text_only
    )
    assert "cannot apply" in refusal(capsys, paper, *train_arguments("run", "--resnet", "resnet50"))


@pytest.mark.slow
def test_other_word_vectors_are_refused_by_name(capsys):
    for name, scale in (("mine.txt", 1), ("other.txt", 2)):
        Path(name).write_text(
            "".join(f"{w} {scale * n % 7} {n % 3}\n" for n, w in enumerate(demo_corpus().lexicon))
        )
    run(goodnews, *train_arguments("run", "--vectors", "mine.txt"))
    scores = run_json(capsys, goodnews, "eval")
    message = refusal(capsys, goodnews, "eval", "--vectors", "other.txt")
    assert "mine.txt" in message and "other.txt" in message
    Path("mine.txt").rename("moved.txt")
    assert "Give --vectors" in refusal(capsys, goodnews, "eval")
    assert run_json(capsys, goodnews, "eval", "--vectors", "moved.txt") == scores
    Path("story.txt").write_text("Ana Ruiz sailed a boat in Oslo.")
    caption = "caption", "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    assert "mine.txt" in refusal(capsys, goodnews, *caption)
    assert run_json(capsys, goodnews, *caption, "--vectors", "moved.txt")["caption"]


def test_the_other_models_checkpoint_is_refused_by_name(capsys):
    assert "a goodnews checkpoint" in refusal(
        capsys, visualnews, "eval", "--run", trained(goodnews)
    )
    assert "a visualnews run" in refusal(capsys, goodnews, *train_arguments(trained(visualnews)))


def test_a_checkpoint_written_on_a_gpu_opens_on_a_cpu(monkeypatch):
    checkpoint = read_checkpoint(trained(goodnews) / "best.pt", goodnews.CAPTIONER)
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:0")
        save_checkpoint(Path("gpu.pt"), checkpoint)
    assert b"cuda:0" in Path("gpu.pt").read_bytes()
    torch.testing.assert_close(goodnews.load("gpu.pt", "cpu").state_dict(), checkpoint["weights"])


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_opening_a_checkpoint_or_a_prepared_folder_runs_no_code(capsys):
    torch.save({"format": 1, "weights": Trap()}, "trap.pt")
    assert "no checkpoint of ours" in refusal(capsys, goodnews, "eval", "--run", "trap.pt")
    shutil.copytree(demo_corpus().folder, "copy")
    np.save("copy/tokens.npy", np.array([Trap()]), allow_pickle=True)
    assert "damaged" in refusal(capsys, goodnews, "train", "--data", "copy")
    assert not Path("sprung").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert Path("sprung").exists()  # the trap does work


def test_a_later_format_version_is_refused(capsys):
    torch.save({"format": 3}, "later.pt")
    assert "format version 3" in refusal(capsys, goodnews, "eval", "--run", "later.pt")
    shutil.copytree(demo_corpus().folder, "copy")
    Path("copy/corpus.json").write_text('{"format": 2}')
    assert "format version 2" in refusal(capsys, goodnews, "train", "--data", "copy")


@both_models
def test_flags_out_of_range_get_one_line(capsys, monkeypatch, paper):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    wrong = "--epochs=0 --dropout=1.5 --learning-rate=nan --batch-size=-1 --seed=-1 --limit=-1"
    for flag in [*wrong.split(), "--hidden=wide", "--preset=huge", "--device=cuda", "--device=tpu"]:
        assert flag.split("=")[0] in refusal(capsys, paper, "train", flag)
    assert "--beam" in refusal(capsys, paper, "eval", "--beam", 0)
    assert "Train one" in refusal(capsys, paper, "eval")
    assert "must divide" in refusal(capsys, visualnews, "train", "--heads", 7)


@both_models
@pytest.mark.slow
def test_splits_that_are_too_small_get_one_line(capsys, paper):
    corpus = text_corpus(("It rained.", "Rain", "train"), ("It snowed.", "Snow", "val"))
    run(paper, "train", "--data", corpus.folder, *TINY, "--epochs", 2)
    err = capsys.readouterr().err
    assert err.count("too small to validate") == 1 and err.count("test split is empty") == 1
    assert "too small to score" in refusal(capsys, paper, "eval")
    assert "no training samples" in refusal(
        capsys, paper, "train", "--data", text_corpus(("a", "b", "test")).folder
    )


# ---- A score means what it says -------------------------------------------------------------

FASTER = "learning_rate(config, epoch)\n", "2 * learning_rate(config, epoch)\n"
TEXT_MODEL = [*TINY, "--max-length", 4, "--epochs", 1]


def history(folder):
    return json.loads(Path(folder, "history.json").read_text())


def in_default_folder(*more):
    return "train", "--data", demo_corpus().folder, *TINY, "--epochs", 1, *more


def stories(count, word="left", **more):
    return [
        {"caption": f"Ann Lee {word} on day {n}", "article": f"Ann Lee {word} Rome {n} times."}
        | more
        for n in range(count)
    ]


def test_after_an_edit_out_is_refused_until_resume_or_fresh_says_what_is_meant(capsys):
    shutil.copytree(trained(goodnews), "run")
    changed = edited(goodnews, FASTER)
    for epochs in (2, 3):
        message = refusal(capsys, changed, *train_arguments("run", epochs=epochs))
        assert "goodnews.py changed" in message and "--fresh" in message and "--resume" in message
    assert snapshot("run") == snapshot(trained(goodnews))
    run(changed, "train", "--out", "run", "--resume", "--epochs", 3)
    assert history("run")[:2] == history(trained(goodnews)) and len(history("run")) == 3
    assert len(list(Path("run").glob("goodnews*.py"))) == 2
    resumed = snapshot("run")
    run(changed, *train_arguments("run", "--fresh", epochs=1))
    assert snapshot("run.old1") == resumed and len(history("run")) == 1


def test_after_an_edit_a_new_run_starts_and_the_hint_can_be_pasted(capsys):
    shutil.copytree(demo_corpus().folder, "copy")
    info = json.loads(Path("copy/corpus.json").read_text())
    Path("copy/corpus.json").write_text(json.dumps(info | {"name": "my news"}))
    arguments = in_default_folder("--data", "copy")
    run(goodnews, *arguments)
    [first] = Path("runs").glob("goodnews-*")
    run(edited(goodnews, FASTER), *arguments)
    assert f"--out {quoted(first)} --resume" in capsys.readouterr().err
    assert quoted(first) != str(first) and len(list(Path("runs").glob("goodnews-*"))) == 2
    run(edited(goodnews, ("Names are too rare", "Names are far too rare")), *arguments)
    assert f"{first} has finished" in capsys.readouterr().err


def test_a_finished_run_that_is_resumed_is_scored_again_by_the_new_code(capsys):
    shutil.copytree(trained(goodnews), "run")
    assert run_json(capsys, goodnews, *train_arguments("run"))["cider"] > 0
    silent = edited(goodnews, ("filled, entities, record[", "[], entities, record["))
    assert run_json(capsys, silent, *train_arguments("run", "--resume"))["cider"] == 0
    assert_same_weights("run", trained(goodnews))


def test_resume_needs_a_run(capsys):
    Path("empty").mkdir()
    for arguments in (train_arguments("empty"), train_arguments("absent"), in_default_folder()):
        assert "holds no run to go on with" in refusal(capsys, goodnews, *arguments, "--resume")
    assert "only one" in refusal(capsys, goodnews, *train_arguments("run", "--resume", "--fresh"))


def test_fewer_epochs_never_give_the_scores_of_more(capsys):
    assert "trained for longer" in refusal(
        capsys, goodnews, *train_arguments(trained(goodnews), epochs=1)
    )
    for epochs in (2, 1):
        run(goodnews, *in_default_folder("--epochs", epochs))
    assert [len(history(folder)) for folder in sorted(Path("runs").glob("goodnews-*"))] == [2, 1]


def test_a_refused_train_leaves_nothing_and_eval_still_finds_the_latest_run(capsys):
    run(goodnews, *train_arguments(trained(goodnews)))
    before = sorted(Path().rglob("*"))
    for wrong in (["--train-size", 999], ["--encoding", "none", "--insertion", "att"]):
        refusal(capsys, goodnews, *in_default_folder(*wrong))
    assert [path for path in sorted(Path().rglob("*")) if path.suffix != ".lock"] == before
    assert run_json(capsys, goodnews, "eval")["n"] == 6


def test_eval_scores_all_of_a_file_without_splits_unless_it_is_the_runs_own(capsys):
    own, other = write_rows("own.jsonl", stories(30)), write_rows("new.jsonl", stories(20, "saw"))
    tested = run_json(capsys, goodnews, "train", "--data", own, *TEXT_MODEL)["n"]
    run(goodnews, "eval", "--data", other)
    printed = capsys.readouterr()
    assert (
        printed.out.startswith("new, every sample, 20 captions\n") and " val, " not in printed.err
    )
    assert goodnews.evaluate(goodnews.load(), other)["n"] == 20
    shutil.rmtree(prepare(own).folder)
    assert run_json(capsys, goodnews, "eval", "--data", shutil.copy(own, "b.jsonl"))["n"] == tested
    assert tested < 10


def test_new_splits_of_the_same_source_never_reach_a_trained_model(capsys, monkeypatch):
    source = write_rows("news.jsonl", stories(30, "met"))
    arguments = "train", "--data", source, *TEXT_MODEL, "--out", "run"
    run(goodnews, *arguments)
    first, tested = prepare(source).folder, Path("run/test.jsonl").read_text()
    assign = data.assign_splits  # as if a student had edited it
    monkeypatch.setattr(data, "assign_splits", lambda *given: assign(*given)[::-1])
    monkeypatch.setattr(data, "preparing_code", lambda: "edited")
    assert set(prepare(source).split("test")) & set(prepare(first).split("train"))

    run(goodnews, "eval", "--data", source, "--predictions", "scored.jsonl")
    assert Path("scored.jsonl").read_text() == tested
    assert "corpus changed" in refusal(capsys, goodnews, *arguments, "--epochs", 2)
    run(goodnews, *arguments, "--epochs", 2, "--resume")
    assert torch.load("run/last.pt", weights_only=True)["data"] == str(first)
    shutil.rmtree(first)
    for command in (["eval", "--data", source], [*arguments, "--epochs", 3, "--resume"]):
        assert "no longer split as it was" in refusal(capsys, goodnews, *command)


def test_a_text_only_model_needs_no_image_and_no_resnet(capsys, monkeypatch):
    monkeypatch.setattr(data, "load_resnet", lambda *_: pytest.fail("a ResNet was loaded"))
    source = write_rows("news.jsonl", stories(8, "lost", image="missing.jpg"))
    run(goodnews, "train", "--data", source, *TEXT_MODEL, "--no-image")
    assert run_json(capsys, goodnews, "eval", "--data", source, "--split", "all")["n"] == 8
    assert len(run_json(capsys, goodnews, "caption", "--data", source)["captions"]) == 8


def test_a_model_that_reads_headlines_says_when_it_has_none(capsys):
    corpus = text_corpus(("It rained in Oslo.", "Rain", "train"))
    model = visualnews.build(replace(visualnews.PRESETS["demo"], headline_length=5), corpus)
    for headline, is_said in (("", True), ("Rain in Oslo", False)):
        visualnews.caption(model, "It rained in Oslo.", headline=headline)
        assert ("was given none" in capsys.readouterr().err) == is_said


def test_caption_takes_a_prepared_folder(capsys):
    where = "--run", trained(goodnews), "--data", demo_corpus().folder
    rows = run_json(capsys, goodnews, "caption", *where)["captions"]
    assert [row["id"] for row in rows] == [demo_corpus().record(i)["id"] for i in range(60)]
    tested = map(json.loads, (trained(goodnews) / "test.jsonl").read_text().splitlines())
    assert {(row["id"], row["generation"]) for row in tested} < {
        (row["id"], row["caption"]) for row in rows
    }


# ---- One switch, one effect -----------------------------------------------------------------


@both_models
def test_decoding_paper_turns_off_every_field_of_ours_and_a_flag_overrides_it(monkeypatch, paper):
    used, write = [], write_captions

    def noting(captioner, model, corpus, indices, decoding, *rest):
        used.append(decoding)
        return write(captioner, model, corpus, indices, decoding, *rest)

    run_folder = trained(paper)
    monkeypatch.setattr(training, "write_captions", noting)
    for more in ([], ["--tidy-names"]):
        run(paper, "eval", "--run", run_folder, "--decoding", "paper", *more)
    plain = paper.Decoding(no_repeat_ngram=0, tidy_names=False, close_holes=False)
    assert used == [plain, replace(plain, tidy_names=True)]
    assert decoding_for(paper.CAPTIONER, asdict(plain), "ours") == paper.Decoding()


@both_models
def test_each_field_of_the_decoding_switches_only_its_own_step(monkeypatch, paper):
    steps = set()

    def note(name, is_on=lambda *_: True):
        function = getattr(data, name)

        def noting(*arguments):
            steps.update([name] if is_on(*arguments) else [])
            return function(*arguments)

        monkeypatch.setattr(data, name, noting)

    own_steps = {
        "no_repeat_ngram": {"block_repeats"},
        "tidy_names": {"with_full_names", "with_a_subject", "without_repeats"},
        "close_holes": {"close_holes"},
    }
    model, every = paper.load(trained(paper), "cpu"), set().union(*own_steps.values())
    note("block_repeats", lambda _, written, n: n > 0)
    for name in every - {"block_repeats"}:
        note(name)
    for field, own in own_steps.items():
        steps.clear()
        off = type(getattr(paper.Decoding(), field))(0)
        paper.predict(model, demo_corpus(), np.arange(2), paper.Decoding(**{field: off}))
        assert steps == every - own


def test_the_copy_bias_works_whatever_else_is_turned_off():
    model = visualnews.load(trained(visualnews), "cpu")
    plain = decoding_for(visualnews.CAPTIONER, {}, "paper")
    without, biased = (
        visualnews.predict(model, demo_corpus(), np.arange(4), replace(plain, copy_bias=bias))
        for bias in (0.0, 20.0)
    )
    assert [result.template for result in without] != [result.template for result in biased]
