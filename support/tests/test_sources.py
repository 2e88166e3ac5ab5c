"""The layouts, column names and articles that people have, and outputs that spare their inputs."""

import gzip
import io
import json
import os
import random
import re
import shlex
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import data
import goodnews
import metrics
from support.base.files import replacing, write_json
from support.base.messages import UserError, quoted
from support.base.text_files import decode
from support.reading.articles import read_article
from support.reading.cleaning import clean
from support.reading.columns import Columns
from support.reading.photos import open_image
from support.reading.records import read_records
from support.tests.helpers import (
    SMALL_IMAGES,
    demo_source,
    finish,
    in_scratch_folder,  # noqa: F401
    needs,
    real_data,
    refusal,
    run,
    start,
    text_corpus,
    trained,
    write_rows,
)
from support.tests.test_inputs import RESNET, photo, table

ROW = {"caption": "A pier", "article": "Ann left Rome."}
STORY = "The teacher Bo Lind flew a kite over the harbour of Lima on Monday, and many came. " * 4
PAGE = f"""<!DOCTYPE html><html><head><title>Pier Post</title></head><body>
<nav><a href="/">Home</a> <a href="/sport">Sport</a></nav><article><p>{STORY}</p></article>
<footer>All rights reserved.</footer></body></html>"""


def read(source, *fields, columns=()):
    records = read_records(Path(source), columns=Columns(columns))
    return [r.problem or tuple(getattr(r, name) for name in fields or ROW) for r in records]


def here(name):
    return os.path.abspath(name)


# ---- Columns and layouts --------------------------------------------------------------------


@pytest.mark.parametrize("name", ["img", "file_name", "Filename", "Image Path", "photo", "images"])
def test_the_usual_names_for_a_column_are_known(name):
    row = {"Title": "Gone", "caption": "A pier", "body": "Ann left.", name: photo("a.jpg")}
    Path("a.csv").write_text(table([row]))
    assert read("a.csv", "headline", "article", "image") == [("Gone", "Ann left.", here("a.jpg"))]


def test_columns_are_reported_and_can_be_named(capsys):
    write_rows("a.jsonl", [{"caption": "A pier", "words": "Ann left.", "snap": photo("a.jpg")}])
    assert "--columns" in refusal(capsys, data, "prepare", "a.jsonl")
    run(data, "prepare", "a.jsonl", "--columns", "article=words")
    said = capsys.readouterr().err
    assert "Columns used: words as article, caption. Ignored: snap." in said
    run(data, "prepare", "a.jsonl", *RESNET, "--columns", "article=words", "image=snap")
    assert "text only" not in capsys.readouterr().out
    wrong = "--columns", "article=words", "image=pic"
    assert "no column 'pic'" in refusal(capsys, data, "prepare", "a.jsonl", *wrong)


def test_splits_from_the_names_of_folders_and_of_files():
    Path("flat").mkdir()
    for split in ("train", "validation"):
        photo(f"hub/{split}/0.jpg")
        write_rows(f"hub/{split}/metadata.jsonl", [ROW | {"file_name": "0.jpg"}])
        write_rows(f"flat/news_{split}.jsonl", [ROW])
    assert read("flat", "split") == [("train",), ("val",)]
    assert read("hub", "split", "image") == [
        ("train", here("hub/train/0.jpg")),
        ("val", here("hub/validation/0.jpg")),
    ]


@pytest.mark.parametrize(
    "document",
    [
        {"caption": {"0": "A pier"}, "article": {"0": "Ann left Rome."}},
        {"caption": ["A pier"], "article": ["Ann left Rome."]},
        {"columns": list(ROW), "index": [0], "data": [list(ROW.values())]},
        [ROW | {"source": {"id": None, "name": "Post"}, "headline": [1]}],
        [ROW | {"article": "['Ann left Rome.']"}],
        [ROW | {"article": "story.txt"}],
        [{"caption": "A pier", "article_path": "story.txt"}],
    ],
)
def test_other_shapes_of_one_record(document):
    Path("story.txt").write_text("Ann left Rome.")
    Path("a.json").write_text(json.dumps(document))
    assert read("a.json") == [tuple(ROW.values())]


def test_parquet_with_its_images_inside():
    parquet = needs("pyarrow.parquet")
    picture = Path(photo("a.png")).read_bytes()
    rows = [ROW | {"image": {"bytes": picture, "path": "elsewhere.png"}}]
    parquet.write_table(needs("pyarrow").Table.from_pylist(rows), "a.parquet")
    [(caption, image)] = read("a.parquet", "caption", "image")
    assert caption == "A pier" and Path(image).read_bytes() == picture


def test_a_workbook_and_the_line_that_names_its_extra(capsys, monkeypatch):
    book = needs("openpyxl").Workbook()
    for row in (["My captions"], [], ["ID", *ROW], [7, *ROW.values()]):
        book.active.append(row)
    book.save("a.xlsx")
    assert read("a.xlsx", "id", *ROW) == [("7", *ROW.values())]
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "pip install openpyxl" in refusal(capsys, data, "prepare", "a.xlsx")


def test_transform_and_tells_files_and_an_image_that_has_no_split():
    article = {"article": "Ann left.", "images": {"0": "One", "1": "Two"}}
    photo("good/images_processed/abc_0.jpg")
    Path("good/article_caption.json").write_text(json.dumps({"abc": article}))
    Path("good/img_splits.json").write_text('{"abc_0": "val"}')
    assert read("good", "split", "image") == [
        ("val", here("good/images_processed/abc_0.jpg")),
        "not in img_splits.json",
    ]
    parts = [
        {"type": "paragraph", "text": "Ann left."},
        {"type": "caption", "text": "A pier", "hash": "ff"},
        {"type": "paragraph", "text": "Bo came."},
    ]
    write_rows("times.json", [{"_id": "x", "split": "valid", "parsed_section": parts}])
    assert read("times.json", *ROW, "split", "image") == [
        ("A pier", "Ann left.\n\nBo came.", "val", here("ff.jpg"))
    ]


def test_addresses_are_called_addresses(capsys):
    write_rows("a.jsonl", [ROW | {"image": "https://post.invalid/a.jpg"}])
    assert "nothing is fetched" in refusal(capsys, data, "prepare", "a.jsonl", *RESNET)


def test_a_chain_of_shared_texts_ids_and_photos_stays_in_one_split():
    rows = []
    for n in range(3):
        own = [photo(f"{n}{k}.png", (n, k, 0)) for k in range(3)]
        chain = zip("abbc", "wwxy", [own[0], own[1], own[2], own[2]], strict=True)
        rows += [
            {"caption": "c", "article": f"{text} {n}", "article_id": f"{key}{n}", "image": image}
            for text, key, image in chain
        ]
    splits = data.prepare(write_rows("a.jsonl", rows), **SMALL_IMAGES).samples["split"]
    assert sorted(splits.reshape(3, 4).tolist()) == [[0] * 4, [1] * 4, [2] * 4]


def test_sampling_keeps_equal_numbers_of_long_enough_captions_from_each_source():
    outlets = ["post"] * 4 + ["herald"] * 2
    rows = [
        {"caption": f"A pier at sea {n}", "article": "Ann left.", "source": name, "split": "train"}
        for n, name in enumerate(outlets)
    ]
    corpus = data.prepare(write_rows("a.jsonl", [*rows, ROW]), sampling="visualnews")
    assert [len(indices) for indices in corpus.sources().values()] == [2, 2]
    assert corpus.info["skipped"]["caption outside 5 to 31 words"] == 1


@pytest.mark.slow
def test_a_terminal_is_sent_no_codes_from_a_file(capsys):
    write_rows("a.jsonl", [ROW | {"source": name, "\x1b": 1} for name in ("A\x1b[31mB", "C\nD")])
    run(data, "stats", "--data", "a.jsonl")
    printed = "".join(capsys.readouterr())
    assert "\x1b" not in printed and r"C\nD" in printed


def test_a_gzipped_file_has_a_limit():
    with pytest.raises(UserError, match="over 1 MB"):
        decode(gzip.compress(b"a" * 2**21), "a.json.gz", unzipped=2**20)


# ---- Text -----------------------------------------------------------------------------------


@pytest.mark.parametrize("seed", range(5))
def test_text_with_no_markup_keeps_all_its_words(seed):
    rng = random.Random(seed)
    pieces = "Ann Amazon.Com <!-- <script> <3 a<b 5>4 R&D &c [ [Ana “[W]e Zoë x_y 3.5 said".split()
    for _ in range(200):
        text = " ".join(rng.choices(pieces, k=rng.randint(1, 12)))
        words = re.findall(r"\w+", text.replace("[W]", "W"))
        assert re.findall(r"\w+", clean(text)) == words and "Amazon. " not in clean(text)


@pytest.mark.parametrize(
    "piece", ["!", '"', '"a." ', "<!--", "<script>", "[", "<a ", "ab.Cd", "<figcaption>"]
)
def test_cleaning_takes_linear_time(piece):
    started = time.process_time()
    assert clean("Ann " + piece * (200_000 // len(piece))).startswith("Ann")
    assert time.process_time() - started < 5


def test_a_tsv_of_quotation_marks_takes_linear_time():
    Path("a.tsv").write_text("caption\tarticle\n" + '"Open\tAnn left.\n' * 5000)
    started = time.process_time()
    assert read("a.tsv") == [('"Open', "Ann left.")] * 5000
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    "content, kind", [(b"%PDF-1.4 Ann", "PDF"), (rb"{\rtf1 Ann}", "RTF"), (b"PK\3\4", "Word")]
)
def test_an_article_that_is_not_text_is_refused_by_name(content, kind):
    Path("story.txt").write_bytes(content)
    with pytest.raises(UserError, match=kind):
        read_article(Path("story.txt"))


def test_a_saved_page_gives_its_story_or_names_the_extra(monkeypatch):
    needs("trafilatura")
    Path("page.html").write_text(PAGE)
    assert read_article(Path("page.html")) == STORY.strip()
    monkeypatch.setitem(sys.modules, "trafilatura", None)
    with pytest.raises(UserError, match="pip install trafilatura"):
        read_article(Path("page.html"))


def test_an_article_from_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("José won.".encode("utf-16"))))
    assert read_article(Path("-")) == "José won."


@pytest.mark.slow
def test_an_article_that_is_named_by_a_string():
    model = goodnews.load(trained(goodnews))
    model.output.bias.data[data.FIRST_TAG] += 30  # a caption of names
    image = photo("a.jpg")
    with pytest.raises(UserError, match="story.txt does not exist"):
        goodnews.caption(model, "story.txt", image)
    Path("story.txt").write_text(STORY)
    assert "Bo Lind" in goodnews.caption(model, "story.txt", image).caption


def test_a_heic_photo():
    needs("pillow_heif").from_pillow(Image.new("RGB", (64, 48), "white")).save("a.heic")
    assert open_image("a.heic").size == (64, 48)


def round_trips(captions):
    lexicon, texts = data.annotate(captions)
    spelt = [data.detokenize([lexicon[word] for word in text["word"]]) for text in texts]
    return [one == other for one, other in zip(spelt, captions, strict=True)]


def test_detokenising_gives_back_what_was_written():
    captions = [
        "A £2.5m pier opens at 7pm, in the style of the ’60s.",
        "It rained - and the girls' team cannot play.",
        "“We’d go,” she said of the 'hit-and-run' (above).",
        "The pier — once a ruin — opens.",
        "The pier – once a ruin – opens -- at last.",
    ]
    assert round_trips(captions) == [True] * 5


@pytest.mark.slow
def test_detokenising_gives_back_99_percent_of_real_captions():
    with gzip.open(real_data("guardian/news.jsonl.gz")) as file:
        captions = [" ".join(clean(json.loads(line)["caption"]).split()) for line in file]
    assert sum(round_trips(captions)) >= 0.99 * len(captions)


# ---- Nothing lost, nothing hung -------------------------------------------------------------


@pytest.mark.slow
def test_no_output_replaces_an_input(capsys):
    Path("story.html").write_text("Ann left.")
    write_rows("mine.jsonl", [ROW | {"article": "story.html", "image": photo("a.png")}])
    os.link("mine.jsonl", "alias.jsonl")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for arguments in (
        "eval --data mine.jsonl --predictions mine.jsonl",
        "eval --data mine.jsonl --predictions alias.jsonl",
        "eval --data mine.jsonl --predictions a.png",
        "caption --data mine.jsonl --gallery story.html",
        "caption --article story.html --image a.png --explain story.html",
        "caption --article story.html --image a.png --explain a.png",
    ):
        line = refusal(capsys, goodnews, *arguments.split(), "--run", trained(goodnews))
        assert "another name" in line
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.skipif(os.name == "nt", reason="needs symbolic links and named pipes")
def test_an_output_is_written_through_a_link_or_into_a_pipe():
    Path("link.json").symlink_to("elsewhere/real.json")
    write_json(Path("link.json"), 1)
    assert Path("link.json").is_symlink() and Path("elsewhere/real.json").read_text() == "1\n"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_json(Path("pipe"), 2)
        assert reader.read() == b"2\n" and Path("pipe").is_fifo()


def test_a_write_that_fails_leaves_the_old_file_and_no_other():
    Path("a.txt").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(Path("a.txt")) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir() == ["a.txt"] and Path("a.txt").read_text() == "old"


@pytest.mark.parametrize(
    "arguments, written",
    [
        ("prepare ../a.jsonl --out .", "corpus.json"),
        ("demo . --size 3", "captioning_dataset.json"),
    ],
)
def test_the_shells_own_folder_can_be_the_output(monkeypatch, arguments, written):
    write_rows("a.jsonl", [ROW])
    os.mkdir("empty")
    monkeypatch.chdir("empty")
    run(data, *arguments.split())
    assert written in os.listdir()  # which fails in a folder that was removed and made again


@pytest.mark.skipif(os.name == "nt", reason="Windows quotes in another way")
def test_a_hint_can_be_pasted_into_a_shell():
    assert shlex.split(f"--run {quoted('my $run; 2')}") == ["--run", "my $run; 2"]


def test_a_source_keeps_the_digest_that_stored_runs_have_recorded():
    source = Path(__file__).with_name("fixtures") / "v1-eeb0ae2" / "news.jsonl"
    assert data.prepare(source).info["digest"] == "25569ffb034af49c"


def test_a_prepared_cache_needs_no_lock(monkeypatch):
    source = write_rows("a.jsonl", [ROW])
    folder = data.prepare(source).folder
    monkeypatch.setattr(metrics.filelock, "FileLock", None)  # as on a disk that cannot be written
    assert data.prepare(source).folder == folder


def test_live_features_follow_a_moved_folder_of_images(capsys):
    write_rows("a.jsonl", [ROW | {"image": Path(photo("images/a.jpg")).name}])
    run(data, "prepare", "a.jsonl", "--out", "out", *RESNET, "--features", "live")
    Path("images").rename("moved")
    run(data, "prepare", "out", "--images", "moved")
    assert Path("out/features.npy").exists()


def test_a_replace_that_is_refused_for_a_moment_is_tried_again(monkeypatch):
    refusals = [PermissionError(), PermissionError()]
    replace = os.replace

    def busy(old, new):
        if refusals:
            raise refusals.pop()
        replace(old, new)

    monkeypatch.setattr(os, "replace", busy)
    write_json(Path("a.json"), 1)
    assert Path("a.json").read_text() == "1\n" and not refusals


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    process = start("-m", "data", "show", "--data", text_corpus(("Ann left.", "Ann")).folder)
    process.stdout.close()
    assert "Broken" not in process.stderr.read() and process.wait() == 0


@pytest.mark.slow
def test_a_script_with_no_main_guard_ends_under_spawn():
    script = f"""
import multiprocessing, data
spawn = multiprocessing.get_context("spawn")
multiprocessing.get_context = lambda _=None: spawn
data.cores = lambda: 2
data.SHARD = 30
data.main(["prepare", {str(demo_source())!r}, "--out", "out", *map(str, {RESNET})])
"""
    Path("script.py").write_text(script)
    assert "__name__ == '__main__'" in finish(start("script.py"), status=1)[1]
