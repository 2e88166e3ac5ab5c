"""Input that could be misread gives the right result or a refusal, and no file is lost."""

import csv
import gzip
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import data
import goodnews
import metrics
from data import Entity
from experiments import baselines, closest, exercises
from experiments.closest import ship
from support.base.messages import UserError
from support.decoding.names import with_full_names
from support.reading.records import read_records
from support.runs.captioning import prepare_one
from support.tests.helpers import (
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    needs,
    refusal,
    run,
    run_json,
    text_corpus,
    trained,
    write_rows,
)

LEAD = "Mayor Ines Valdor opened the rebuilt ferry pier in Port Ansel on Tuesday, after a storm."
REST = "The pier cost $14 million and can take two boats at once, the harbour authority has said."
ROWS = [{"id": n, "caption": f"Boat {n} sails.", "article": f"Boat {n} left."} for n in range(3)]


def table(path, rows=ROWS):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_rows(path, rows)


def read(source):
    return list(read_records(Path(source)))


# ---- Scores ---------------------------------------------------------------------------------


def test_references_are_not_scored_against_themselves(capsys):
    table("mine.jsonl", [row | {"output": "A boat."} for row in ROWS])
    flags = "mine.jsonl", "--references", table("news.jsonl")
    assert "'generation'" in refusal(capsys, metrics, *flags)


@pytest.mark.parametrize(
    "row, cause",
    [
        ("\"['A', 'red', 'boat']\",A boat", "list of words"),
        ("A red boat,\"['A', 'boat']\"", "line 2: 'generation' is a list"),
        ("A boat,\"[{'text': 'A'}]\"", "line 2 has no plain text"),
        ('"c(""A boat"", ""A ship"")",A boat', "line 2 has no plain text"),
        ("NA,NA", "line 2: a reference is blank"),
    ],
)
def test_a_cell_that_is_no_caption_is_refused(capsys, row, cause):
    Path("mine.csv").write_text(f"caption,generation\n{row}\n")
    assert cause in refusal(capsys, metrics, "mine.csv")


def test_a_models_special_tokens_are_named(capsys):
    table("mine.jsonl", [row | {"generation": "<start> A boat </s> [SEP]"} for row in ROWS])
    run(metrics, "mine.jsonl", "--spacy", "")
    assert "</s>, <start>, [SEP] in the generations" in capsys.readouterr().err


# ---- Splits ---------------------------------------------------------------------------------


def test_copies_of_a_story_stay_in_one_split():
    rows = []
    for n in range(30):
        story = f"Ann's boat {n} left, at last. It rained."
        copies = [story, story.replace("'", "’"), story.replace(". ", ".\n\n"), story.upper()]
        copies += [story.replace(",", " —"), f"<p>{story}</p>"]
        rows += [{"caption": f"Photo {k}", "article": copy} for k, copy in enumerate(copies)]
    splits = data.prepare(table("news.jsonl", rows)).samples["split"].reshape(30, 6)
    assert (splits == splits[:, :1]).all() and set(splits.flat) == {0, 1, 2}


def test_a_training_sample_that_is_also_held_out_is_skipped_and_counted():
    corpus = text_corpus(
        ("Ann's boat left.", "A boat.", "train"),
        ("ANN’S BOAT LEFT", "A boat", "test"),
        ("Bo came.", "Bo.", "val"),
        ("Bo came.", "Bo.", "train"),
        ("Bo came.", "Another photo of Bo.", "train"),  # as in GoodNews's own splits
    )
    assert corpus.captions(corpus.split("train")) == ["Another photo of Bo."]
    assert corpus.info["skipped"] == {"also in validation or test": 2}
    assert corpus.info["splits"] == {"train": 1, "val": 1, "test": 1}


def test_a_figures_caption_is_no_part_of_the_article_but_can_be_the_caption():
    caption = "<figcaption>Ann waves.</figcaption>"
    corpus = text_corpus((f"<p>It opened.</p><figure>{caption}</figure><p>It rained.</p>", caption))
    assert corpus.spelt(0, "article") == "It opened. It rained."
    assert corpus.spelt(0, "caption") == "Ann waves."


# ---- Names ----------------------------------------------------------------------------------


def full_names(mentions):
    """From and to a list such as "Ann Lee, Oslo/GPE", in which a name with no tag is a PERSON."""
    pairs = [mention.partition("/")[::2] for mention in mentions.split(", ")]
    entities = with_full_names([Entity(text, tag or "PERSON", 0) for text, tag in pairs])
    return ", ".join(f"{e.text}/{e.tag}".removesuffix("/PERSON") for e in entities)


@pytest.mark.parametrize(
    "mentions",
    [
        "Paris Hilton, Paris/GPE, Paris",
        "Michael Jordan, Jordan/GPE, Jordan",
        "Harrison Ford, Ford/ORG",
        "Ann McDonald, McDonald’s",
        "Ann Jones, Jones, Bo Jones",
        "Ann Jones, Jones, Bo Jones’s/ORG",
        "Ann Lee, Lee, Lee Marvin",
        "Lee, Ann Lee",
        "Trader Joe’s, Joe Lind, Joe",
    ],
)
def test_a_name_stays_itself_where_there_is_doubt(mentions):
    assert full_names(mentions) == mentions


def test_a_surname_becomes_the_only_name_that_has_it():
    assert full_names("Ann Lee’s, Lee, Lee County/GPE") == "Ann Lee, Ann Lee, Lee County/GPE"
    found = full_names("Ann McDonald, McDonald, McDonald’s, McDonald’s/ORG")
    assert found == "Ann McDonald, Ann McDonald, McDonald’s, McDonald’s/ORG"


# ---- Tables ---------------------------------------------------------------------------------


def test_a_folder_that_is_not_read_is_named(capsys):
    for folder in ("train2017", "val2017", "eval"):
        table(f"news/{folder}/metadata.jsonl")
    assert [record.split for record in read("news")] == ["train"] * 3 + ["val"] * 3
    assert "left out: eval." in capsys.readouterr().err


@pytest.mark.parametrize(
    "files, cause",
    [
        ("sample.jsonl train/a.jsonl test/a.jsonl", "ambiguous"),
        ("news.jsonl news.jsonl.gz", "ambiguous"),
        ("train/a.jsonl train/b.jsonl test/a.jsonl", "ambiguous"),
        ("dataset_dict.json train/state.json", "to_parquet"),
        ("state.json data-0.arrow", "to_parquet"),
    ],
)
def test_a_folder_that_can_be_read_two_ways_is_refused(files, cause):
    for file in files.split():
        path = table(f"news/{file}")
        if path.suffix == ".gz":
            path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match=cause):
        read("news")


def test_features_for_several_tables_are_refused(capsys):
    table("news/train.jsonl"), table("news/test.jsonl"), np.save("f.npy", np.ones((6, 4)))
    assert "'split' column" in refusal(capsys, data, "prepare", "news", "--image-features", "f.npy")


def test_parquet_shards_with_bytes_for_text_and_an_unreadable_unused_column():
    arrow, parquet = needs("pyarrow"), needs("pyarrow.parquet")
    for n, name in enumerate(["train/0.parquet", "train/1.parquet", "test/0.parquet"]):
        columns = dict(caption=[f"José {n}".encode()], article=["A boat left."])
        columns["seen"] = arrow.array([1_700_000_000_123_456_789], arrow.timestamp("ns"))
        parquet.write_table(arrow.table(columns), table(f"news/{name}"))
    found = [(record.caption, record.split) for record in read("news")]
    assert found == [("José 2", "test"), ("José 0", "train"), ("José 1", "train")]


@pytest.mark.parametrize("missing", ["NA", "N/A", "NULL", "\\N", "nan", "None", "#N/A", "#REF!"])
def test_a_missing_value_is_blank_in_every_column(missing):
    rows = [[missing] * 5, ["#WINNING!", "NA won.", "Nan", "7", "test"]]
    lines = ["caption,article,headline,article_id,split", *map(",".join, rows)]
    Path("news.csv").write_text("\n".join(lines))
    found = [[r.caption, r.article, r.headline, r.article_id, r.split] for r in read("news.csv")]
    assert found == [[""] * 5, rows[1]]


def test_photos_that_share_their_storys_id_are_all_kept_under_ids_of_their_own():
    rows = [{"id": "s", "caption": caption, "article": LEAD} for caption in ("A", "B", "C", "C")]
    corpus = data.prepare(table("news.jsonl", rows))
    assert corpus.captions(corpus.split("all")) == ["A", "B", "C"]
    assert len({corpus.record(index)["id"] for index in range(3)}) == 3
    assert corpus.info["skipped"] == {"repeated record": 1}


def test_mongodbs_ids():
    own = {"_id": {"$oid": "ff"}, "article_id": {"$numberInt": "7"}}
    rows = [ROWS[1] | own, {"caption": "A boat.", "article": LEAD} | own]
    assert [(r.id, r.article_id) for r in read(table("a.jsonl", rows))] == [("1", "7"), ("ff", "7")]


def test_quotation_marks_that_spark_escapes_with_a_backslash():
    Path("news.csv").write_text('caption,article\n"The \\"Tern\\"","\\"Go,\\" she said."\n')
    assert [(r.caption, r.article) for r in read("news.csv")] == [('The "Tern"', '"Go," she said.')]


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize(
    "rows",
    [
        'a|A boat.|"We won, Ann said.\nb|A pier.|It opened.\nc|A sail.|It is 24 by 36"\n',
        'a|"The Tern|It left.\nb|A pier.|It is 24 by 36"\n',  # closed in another column
        'a|A boat.|"We won.\nb|A sail of 36"|It tore.\n',
        'a|A boat.|"We won.\nb|A pier.|It opened.\n',  # never closed
    ],
)
def test_rows_that_a_stray_quotation_mark_would_merge_are_refused(rows, delimiter):
    Path("news.csv").write_text(f"id|caption|article\n{rows}d|A|B\n".replace("|", delimiter))
    with pytest.raises(UserError, match="line 2: a quotation mark"):
        read("news.csv")


@pytest.mark.parametrize("columns", [("caption", "article"), ("article", "caption")])
def test_paragraphs_are_not_taken_for_merged_rows(columns):
    articles = [f'Ann, {n}, left.\nIt cost 1,000m, or so. "Yes," she said.' for n in range(20)]
    articles += ["Good morning,\nIt rained.", "Ann left.\nIt rained,and she came back."]
    with open("news.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({"caption": "A boat.", "article": article} for article in articles)
    assert [record.article for record in read("news.csv")] == articles


@pytest.mark.parametrize("names", [("context", "text"), ("body", "content")])
def test_two_columns_that_could_be_the_article_are_refused(capsys, names):
    table("news.jsonl", [{"caption": "A boat."} | dict.fromkeys(names, "A boat left.")])
    assert "--columns article=" in refusal(capsys, data, "prepare", "news.jsonl")


@pytest.mark.slow
def test_a_row_without_a_photo_is_captioned_only_where_the_photo_is_optional(capsys):
    photo = demo_corpus().record(0)["image"]
    table("new.jsonl", [{"id": "a", "article": LEAD, "image": photo}, {"id": "b", "article": REST}])
    for module, flags, ids in (
        (baselines, ("--model", "closest"), ["a", "b"]),
        (goodnews, ("--run", trained(goodnews)), ["a"]),
    ):
        rows = run_json(capsys, module, "caption", *flags, "--data", "new.jsonl")["captions"]
        assert [row["id"] for row in rows] == ids


def test_own_features_keep_the_photos_for_the_gallery():
    photo = demo_corpus().record(0)["image"]
    table("news.jsonl", [row | {"image": photo} for row in ROWS]), np.save("f.npy", np.eye(3))
    assert data.prepare("news.jsonl", image_features="f.npy").photo(2) == photo


def test_an_extract_loads_no_resnet(capsys, monkeypatch):
    photo = demo_corpus().record(0)["image"]
    monkeypatch.setattr(data, "load_resnet", None)
    table("news.jsonl", [row | {"image": photo} for row in ROWS])
    flags = "--model", "lead", "--data", "news.jsonl", "--split", "all"
    assert run_json(capsys, baselines, "eval", *flags)["n"] == 3


# ---- Pasted articles ------------------------------------------------------------------------


def as_read(article):
    return prepare_one(article, None, text_corpus((LEAD, "A pier.")).parts).spelt(0, "article")


@pytest.mark.parametrize(
    "story",
    [
        f"By Christmas Eve, the pier had reopened (at last)\n\nNASA - its owner - said so. {REST}",
        f"By Friday\nthe pier was open. {REST}",
        "The winners were:\n\n- Ana Ruiz\n- Bo Keller\n\nOslo",
        f"The pier in Port\nAnsel reopened\non Tuesday.\n{LEAD}\nAna Ruiz",
        f"{LEAD}\n\nBy Jo Marsh\n\nCopyright lawyers met in Oslo.",
        "Pier opens",
    ],
)
def test_every_word_of_a_pasted_story_is_read(story):
    assert as_read(story).split() == story.split()


def test_a_byline_at_the_very_top_is_left_out_and_named(capsys):
    assert as_read(f"By Jo Marsh and Peter Lind\n\n{LEAD}") == LEAD
    assert "left out: By Jo Marsh and Peter Lind" in capsys.readouterr().err


@pytest.mark.slow
def test_spacy_is_given_a_long_paragraph_in_pieces_and_no_word_is_lost(monkeypatch):
    pipe, lengths = metrics.load_spacy().pipe, []

    def measured(pieces, **options):
        lengths.extend(len(piece) for piece, _ in pieces)
        return pipe(pieces, **options)

    monkeypatch.setattr(metrics, "load_spacy", lambda _: SimpleNamespace(pipe=measured))
    story = " ".join([LEAD] * 130)
    lexicon, [text] = data.annotate([story])
    assert data.spell(text, lexicon) == story and len(data.sentences(text)) == 130
    assert max(lengths) <= 10_001 < len(story)


@pytest.mark.slow
@pytest.mark.parametrize("marks", ["“”", '""'])
def test_an_extract_has_both_of_its_quotation_marks(marks):
    story = f"{marks[0]}We did it. It has been a long wait,{marks[1]} {LEAD}"
    caption = closest.caption(closest.load(), story).caption
    assert re.fullmatch(f'{marks[0]}[^“”"]+{marks[1]}[^“”"]*', caption)


# ---- Outputs --------------------------------------------------------------------------------


@pytest.mark.slow
def test_no_flag_that_names_an_output_replaces_another_file(capsys):
    model = "--run", trained(goodnews)
    Path("story.txt").write_text(LEAD)
    Path("class/empty").mkdir(parents=True)
    one = "caption", *model, "--article", "story.txt", "--image", demo_corpus().record(0)["image"]
    ready = "--data", demo_corpus().folder
    commands = [
        ("a.jsonl", goodnews, "eval", *model, "--predictions"),
        ("a.html", goodnews, "eval", *model, "--gallery"),
        ("a.html", goodnews, *one, "--explain"),
        ("a.png", goodnews, *one, "--explain"),
        ("a.png", goodnews, "runs", model[1], "--plot"),
        ("a.png", goodnews, "runs", model[1], "--compare", "--plot"),
        ("a.jsonl", baselines, "eval", "--model", "lead", *ready, "--predictions"),
        ("a.csv", exercises, "grade", "class", "--tasks", "sif", "--csv"),
        ("a.pt", ship, "photos", "news"),
        ("a.txt", goodnews, "train", *ready, "--out"),
        ("a.txt", data, "prepare", table("news.jsonl"), "--out"),
        ("a.txt", data, "collect", "story.txt", "--out"),
        ("a.txt", data, "demo"),
        ("a.txt", exercises, "make"),
    ]
    theirs = json.dumps({"id": 1, "caption": "a", "generation": "by another program"})
    for name, module, *arguments in commands:
        Path(name).write_text(theirs)
        assert name in refusal(capsys, module, *arguments, name)
        assert Path(name).read_text() == theirs
    shutil.rmtree("class")
    for name, module, *arguments in commands[:5]:  # but its own file, it does replace
        Path(name).unlink()
        run(module, *arguments, name), run(module, *arguments, name)
    assert "JSON Lines" in refusal(capsys, goodnews, "eval", *model, "--predictions", "new.csv")
