"""What the tests share: a scratch cache, tiny corpora and ways to run the commands."""

import atexit
import contextlib
import csv
import html
import importlib.util
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image

import data
import goodnews
import training
import visualnews
from data import Caption, Tag, prepare
from experiments import hub, tell
from support.base.messages import run_command
from support.decoding.names import close_holes
from support.reading.columns import Columns
from support.reading.demo import write_demo
from support.reading.records import read_records
from support.runs.captioning import prepare_one
from support.showing import explaining

ROOT = Path(__file__).resolve().parents[2]
SCRATCH = Path(tempfile.mkdtemp(prefix="news-captioning-"))
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
os.environ["NEWS_CAPTIONING_DATA"] = str(SCRATCH / "cache")  # pretrained parts stay where they are

SMALL_IMAGES = dict(resnet="resnet18", image_size=64)
TINY = ["--preset", "demo", "--hidden", "16", "--min-count", "2", "--batch-size", "8"]
both_models = pytest.mark.parametrize(
    "paper", [goodnews, visualnews], ids=["goodnews", "visualnews"]
)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """It also leaves out curves.png, which takes longer to draw than these tiny models train."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "draw_curves", lambda *_: None)


def demo_source(size=60, seed=0):
    folder = SCRATCH / f"demo-{size}-{seed}"
    if not folder.exists():
        write_demo(folder, size, seed)
    return folder


@cache
def demo_corpus(size=60, seed=0):
    return prepare(demo_source(size, seed), **SMALL_IMAGES)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def text_corpus(*rows):
    """A prepared text-only corpus of (article, caption, split) rows."""
    rows = [dict(zip(("article", "caption", "split"), row, strict=False)) for row in rows]
    return prepare(write_rows(Path(tempfile.mkdtemp(dir=SCRATCH)) / "news.jsonl", rows))


def run(module, *arguments):
    """A command, in this process."""
    run_command(lambda: module.main([str(argument) for argument in arguments]))


def run_json(capsys, module, *arguments):
    capsys.readouterr()
    run(module, *arguments, "--json")
    return json.loads(capsys.readouterr().out)


def refusal(capsys, module, *arguments):
    """The one line with which a command exits with status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        run(module, *arguments)
    printed = capsys.readouterr()
    assert stopped.value.code == 2 and printed.out == ""
    [message] = printed.err.split("error: ", 1)[1].splitlines()
    return message


def train_arguments(out, *more, epochs=2):
    arguments = ["train", "--data", demo_corpus().folder, *TINY, "--epochs", epochs, "--out", out]
    return [str(argument) for argument in [*arguments, "--device", "cpu", *more]]


@cache
def trained(paper):
    """A finished run on the tiny demo, for tests that leave it unchanged."""
    run(paper, *train_arguments(SCRATCH / paper.__name__))
    return SCRATCH / paper.__name__


def start(*arguments, **options):
    """Python in a process of its own, with the repository importable."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | options.pop("env", {})
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, encoding="utf-8")
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], env=environment, **pipes, **options
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def needs(module):
    """An optional package. Its tests skip without it, except in CI."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


@cache
def _hub_has(name):
    with contextlib.suppress(Exception):  # each version of the library has errors of its own
        return bool(needs("huggingface_hub").hf_hub_download(name, "config.json"))


def needs_hub(name):
    """A model of huggingface.co. Its tests skip where it is neither cached nor within reach."""
    library = needs("transformers")
    if not _hub_has(name):
        pytest.skip(f"{name} cannot be fetched")
    return library


def real_data(name):
    """A corpus that cannot be distributed with the code. Tests on it skip where it is absent."""
    folder = os.environ.get("NEWS_CAPTIONING_CORPORA")
    if not folder or not (ROOT / folder / name).exists():
        pytest.skip(f"NEWS_CAPTIONING_CORPORA names no folder with {name}")
    return ROOT / folder / name


def weights(folder, name="last.pt"):
    return torch.load(Path(folder, name), weights_only=True)["weights"]


def edited(module, *edits):
    """A copy of a top-level module with these (old, new) edits, as a student would leave it."""
    source = Path(module.__file__).read_text("utf-8")
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path = Path(tempfile.mkdtemp(dir=SCRATCH), f"{module.__name__}.py")
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    copy = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy


def in_chromium(page):
    """The page's document, once its scripts have run."""
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom user-data-dir=profile"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), Path(page).resolve().as_uri()]
    return subprocess.run(command, capture_output=True, timeout=120, encoding="utf-8").stdout


def stored(*path):
    return json.loads(Path(*path).read_text())


needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")


RECORDS = [
    {
        "id": "7",
        "caption": "José at the café…”",
        "article": 'He said "no", twice; then left.\n\nIt rained.',
        "split": "train",
    },
    {
        "id": "8",
        "caption": '"Stop," she said',
        "article": "A\ttab costs €3 – or £2.",
        "split": "val",
    },
]


RESNET = ("--resnet", "resnet18", "--image-size", 64)


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def as_csv(rows=RECORDS, delimiter=",", header=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows=RECORDS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMS = {
    "a.jsonl": lines,
    "lines.json": lines,
    "a.json": lambda rows=RECORDS: json.dumps(rows, indent=1, ensure_ascii=False),
    "a.csv": as_csv,
    "semicolons.csv": lambda rows=RECORDS: as_csv(rows, ";"),
    "a.tsv": lambda rows=RECORDS: as_csv(rows, "\t"),
}


def records_in(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    records = read_records(Path(name))
    return [r.problem or {key: getattr(r, key) for key in RECORDS[0]} for r in records]


def run_prepare(capsys, source, *more):
    return run_json(capsys, data, "prepare", source, *RESNET, *more)


def photo(path, colour="red", size=(40, 30)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return str(path)


ROW = {"caption": "A pier", "article": "Ann left Rome."}


STORY = "The teacher Bo Lind flew a kite over the harbour of Lima on Monday, and many came. " * 4


def fields_in(source, *fields, columns=()):
    records = read_records(Path(source), columns=Columns(columns))
    return [r.problem or tuple(getattr(r, name) for name in fields or ROW) for r in records]


def here(name):
    return os.path.abspath(name)


LEAD = "Mayor Ines Valdor opened the rebuilt ferry pier in Port Ansel on Tuesday, after a storm."


REST = "The pier cost $14 million and can take two boats at once, the harbour authority has said."


BOATS = [{"id": n, "caption": f"Boat {n} sails.", "article": f"Boat {n} left."} for n in range(3)]


def table(path, rows=BOATS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def all_records(source):
    return list(read_records(Path(source)))


posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")


def assert_same_weights(a, b):
    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(a, name), weights(b, name), rtol=0, atol=0)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.005)


def snapshot(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


TEXT_MODEL = [*TINY, "--max-length", 4, "--epochs", 1]


def stories(count, word="left", **more):
    return [
        {"caption": f"Ann Lee {word} on day {n}", "article": f"Ann Lee {word} Rome {n} times."}
        | more
        for n in range(count)
    ]


AVERAGE = "return vectors.mean(0)"


def train_by_default(capsys, paper, *more, data=None):
    """Train without --out. Returns the scores, and what was said."""
    capsys.readouterr()
    run(
        paper,
        "train",
        "--data",
        data or demo_corpus().folder,
        *TINY,
        "--epochs",
        1,
        "--json",
        *more,
    )
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def output(name, generations, ids=None):
    """Sample n's reference is "Ann Lee sails boat n to Oslo."."""
    rows = [
        {"id": n, "caption": f"Ann Lee sails boat {n} to Oslo.", "generation": generations[n]}
        for n in ids or range(len(generations))
    ]
    return write_rows(name, rows)


def article(index):
    return demo_corpus().spelt(index, "article")


def at_both_widths(page, script):
    """What the script returns inside the page, 390 and 1280 pixels wide."""
    text = html.escape(Path(page).read_text("utf-8"))
    frames = [f'<iframe width={w} height=700 srcdoc="{text}"></iframe>' for w in (390, 1280)]
    probe = f"""(() => {{ const one = q => document.querySelector(q), root = one("html");
        const all = q => [...document.querySelectorAll(q)];
        const sideways = root.scrollWidth > root.clientWidth;
        return {{sideways, ...(() => {{ {script} }})()}} }})()"""
    report = f"""<script>onload = () => document.body.textContent =
        JSON.stringify([0, 1].map(n => frames[n].eval({json.dumps(probe)})))</script>"""
    Path("frames.html").write_text(f"<meta charset=utf-8>{report}{''.join(frames)}", "utf-8")
    return json.loads(re.search("<body>(.*)</body>", in_chromium("frames.html"), re.S)[1])


ESCAPED = 'She typed &lt;/script&gt;&lt;img src=x onerror="alert(1)"&gt; twice.'


ARTICLE = f"It rained. Zygmunt Quill sailed a boat in Oslo on Monday. {ESCAPED}"


def explained(paper, words, article=ARTICLE):
    """The explanation of a caption chosen here."""
    model = paper.load(trained(paper), "cpu")
    corpus = prepare_one(article, demo_corpus().photo(0), demo_corpus().parts)
    entities = corpus.entities(0, "article")
    filled = close_holes(words, visualnews.clean_tags(words, entities))
    result = data.finish(words, filled, entities, "")
    return paper.CAPTIONER.explain(model, corpus, result), model, corpus


TAGGED = [Tag("PERSON_"), "in", "the", Tag("LAW_")]


def by_hand(word="a", image=(), photo=""):
    step = explaining.Step(word, None, list(image), [[1.0], []], [0.5, 0.5, 0.0], note=word)
    return explaining.Explanation(Caption(word, word, []), [step], [[word], []], False, photo)


CPU, META = torch.device("cpu"), torch.device("meta")


def dead_links(pages):
    dead = []
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            page = (path.parent / target).resolve() if target else path
            titles = re.findall("^#+ (.*)", pages.get(page, ""), re.M)
            anchors = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
            if not page.exists() or anchor not in ["", *anchors]:
                dead.append(f"{path.name}: {target}#{anchor}")
    return dead


@cache
def tiny_roberta(width=8):
    library = needs_hub(tell.PRESETS["demo"].roberta)
    folder = str(SCRATCH / f"roberta-{width}")
    tokeniser = hub.tokeniser(tell.PRESETS["demo"].roberta)
    tokeniser.save_pretrained(folder)
    sizes = dict(hidden_size=width, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
    config = library.RobertaConfig(vocab_size=len(tokeniser), max_position_embeddings=514, **sizes)
    library.RobertaModel(config).save_pretrained(folder)
    return folder


SMALL_TELL = tell.Config(hidden=8, heads=2, feed_forward=8, layers=2, dropout=0.0, max_length=30)


def patch_everywhere(monkeypatch, name, replacement):
    """Replace a function in each module of ours that has imported it."""
    ours = r"data|metrics|training|goodnews|visualnews|(support|experiments)\.(?!tests).*"
    modules = [m for key, m in sys.modules.items() if re.fullmatch(ours, key) and name in vars(m)]
    original = getattr(min(modules, key=lambda m: m.__name__.startswith("experiments")), name)
    for module in [module for module in modules if getattr(module, name) is original]:
        monkeypatch.setattr(module, name, replacement)


def program_copy(*edits):
    """A copy of the program in the working folder, with these (file, old, new) edits."""
    if not Path("program").exists():
        shutil.copytree(ROOT / "support", "program/support", ignore=shutil.ignore_patterns("tests"))
        for path in ROOT.glob("*.py"):
            shutil.copy(path, "program")
    for file, old, new in edits:
        source = Path("program", file).read_text("utf-8")
        assert source.count(old) == 1, old
        Path("program", file).write_text(source.replace(old, new), "utf-8")
    return Path("program").resolve()


def files_run_by(work):
    """The files of ours that have a function which this work calls."""
    names = set()
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_filename))
    try:
        work()
    finally:
        sys.setprofile(None)
    paths = [Path(name) for name in names if Path(name).is_relative_to(ROOT)]
    return {path.relative_to(ROOT).as_posix() for path in paths if "tests" not in path.parts}
