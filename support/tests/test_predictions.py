"""Files of captions to score, in other programs' forms."""

import csv
import json
from pathlib import Path

import pytest
from pytest import approx

import metrics
from support.reading.predictions import read_predictions
from support.tests.helpers import (
    BOATS,
    in_scratch_folder,  # noqa: F401
    output,
    refusal,
    run,
    run_json,
    table,
    write_rows,
)


def test_references_are_not_scored_against_themselves(capsys):
    table("mine.jsonl", [row | {"output": "A boat."} for row in BOATS])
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
    table("mine.jsonl", [row | {"generation": "<start> A boat </s> [SEP]"} for row in BOATS])
    run(metrics, "mine.jsonl", "--spacy", "")
    assert "</s>, <start>, [SEP] in the generations" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_command_scores_a_prediction_file_in_any_encoding(capsys, encoding):
    rows = [
        {
            "id": 1,
            "caption": ["José García in Paris.", "José García smiles."],
            "generation": "José García in Rome.",
        },
        {"id": 2, "caption": "A quiet street.", "generation": ""},
    ]
    text = "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    Path("p.jsonl").write_bytes(text.encode(encoding))
    scores = run_json(capsys, metrics, "p.jsonl")
    assert scores == run_json(capsys, metrics, write_rows("clean.jsonl", rows))
    assert (scores["n"], scores["ne_precision"], scores["ne_recall"]) == (2, 50, 50)
    assert (
        list(scores)
        == (
            "n bleu1 bleu2 bleu3 bleu4 meteor rouge_l cider ne_precision ne_recall "
            "ne_partial_precision ne_partial_recall ne_recall_by_tag ne_count_by_tag"
        ).split()
    )


@pytest.mark.parametrize(
    "line", ['{"caption": "a"}', '{"caption": [], "generation": "a"}', '{"cap']
)
def test_a_bad_prediction_stops_the_scoring_and_is_named(capsys, line):
    Path("p.jsonl").write_text('{"caption": "a", "generation": "a"}\n' + line)
    assert "p.jsonl, line 2" in refusal(capsys, metrics, "p.jsonl")


SEVERAL = [
    (["Ann Lee sails to Oslo today.", "A boat, at sea."], "Ann Lee sails to Oslo today."),
    (["Bo's red kite.", "Bo Lind flies a kite in Lima."], "Bo Lind flies a kite in Lima."),
]


def test_several_references_count_as_several_in_every_form(capsys):
    rows = [{"caption": wanted, "generation": text} for wanted, text in SEVERAL]
    expected = run_json(capsys, metrics, write_rows("lists.jsonl", rows))
    assert expected["bleu4"] == approx(100)
    for spell in (json.dumps, repr):
        with open("cells.csv", "w", newline="") as file:
            cells = [(spell(wanted), text) for wanted, text in SEVERAL]
            csv.writer(file).writerows([("caption", "generation"), *cells])
        assert run_json(capsys, metrics, "cells.csv") == expected
    rows = [
        {"id": n, "caption": one, "generation": text}
        for n, (wanted, text) in enumerate(SEVERAL)
        for one in wanted
    ]
    assert run_json(capsys, metrics, write_rows("rows.jsonl", rows)) == expected
    for photo in ("image", "Image Name", "img_id"):  # with or without an id for each row
        for own in ("id", "number"):
            by_photo = [row | {"id": None, own: n, photo: row["id"]} for n, row in enumerate(rows)]
            assert run_json(capsys, metrics, write_rows("photos.jsonl", by_photo)) == expected
    notes = [{"id": n, "image_id": r["id"], "caption": r["caption"]} for n, r in enumerate(rows)]
    Path("coco.json").write_text(json.dumps({"images": [], "annotations": notes}))
    results = [{"image_id": n, "caption": text} for n, (_, text) in enumerate(SEVERAL)]
    Path("results.json").write_text(json.dumps(results))
    assert run_json(capsys, metrics, "results.json", "--references", "coco.json") == expected
    assert "give --references" in refusal(capsys, metrics, "results.json")


def test_one_photo_in_two_stories_is_two_samples():
    rows = [{"id": n, "image": "a.jpg", "caption": "A", "generation": f"B {n}"} for n in range(2)]
    assert list(read_predictions(write_rows("p.jsonl", rows))) == ["0", "1"]


@pytest.mark.parametrize(
    "text, warning", [("Ann 's boat , in Oslo .", "tokenised"), ("ann’s boat.", "lower case")]
)
def test_generations_in_another_form_get_a_warning(capsys, text, warning):
    run(metrics, write_rows("p.jsonl", [{"caption": "Ann’s boat.", "generation": text}] * 2))
    [line] = capsys.readouterr().err.splitlines()
    assert warning in line and "generations" in line


def test_other_ids_or_other_references_are_refused(capsys):
    command = output("a.jsonl", "ABC"), "--against", "b.jsonl"
    for ids in ([0, 1], [0, 1, 3], [0, 1, 2, 3]):
        output("b.jsonl", "ABCD", ids)
        assert "other ids" in refusal(capsys, metrics, *command)
    Path("b.jsonl").write_text(Path("a.jsonl").read_text().replace("boat 1", "ship 1"))
    assert "another reference for '1'" in refusal(capsys, metrics, *command)


@pytest.mark.parametrize("column, value", [("url", "https://post.test/a"), ("file", "story.txt")])
def test_the_place_of_an_article_is_no_photo(column, value):
    rows = [{"id": n, column: value, "caption": f"Boat {n}", "generation": "Boat"} for n in (1, 2)]
    assert list(read_predictions(write_rows("p.jsonl", rows))) == ["1", "2"]
    rows = [row | {"file_name": "a.jpg"} for row in rows]
    assert list(read_predictions(write_rows("p.jsonl", rows))) == ["1"]


@pytest.mark.parametrize("count, as_item", [(1, str), (2, str), (2, lambda t: {"caption": t})])
def test_pycocoevalcaps_dictionaries_are_read(count, as_item):
    samples = {str(n): pair for n, pair in enumerate(SEVERAL[:count])}
    gts = {key: list(map(as_item, wanted)) for key, (wanted, _) in samples.items()}
    Path("gts.json").write_text(json.dumps(gts))
    Path("res.json").write_text(json.dumps({k: [as_item(t)] for k, (_, t) in samples.items()}))
    assert read_predictions(Path("res.json"), Path("gts.json")) == samples


def test_an_object_of_captions_is_read():
    Path("gts.json").write_text(json.dumps({"a": SEVERAL[0][0], "b": "A kite."}))
    Path("res.json").write_text(json.dumps({"a": "A boat.", "b": ""}))
    expected = {"a": (SEVERAL[0][0], "A boat."), "b": (["A kite."], "")}
    assert read_predictions(Path("res.json"), Path("gts.json")) == expected


def test_two_text_files_are_scored_line_by_line(capsys):
    Path("ref.txt").write_bytes(b'"Stop," she said\r\nA boat, at sea.\r\nA kite.')
    Path("hyp.txt").write_text("She said stop.\n\nA red kite.\n\n \n")
    assert list(read_predictions(Path("hyp.txt"), Path("ref.txt")).values()) == [
        (['"Stop," she said'], "She said stop."),
        (["A boat, at sea."], ""),
        (["A kite."], "A red kite."),
    ]
    Path("hyp.txt").write_text("She said stop.\nA red kite.\n")
    assert "2 lines and ref.txt has 3" in refusal(
        capsys, metrics, "hyp.txt", "--references", "ref.txt"
    )


def test_a_table_in_a_text_file_is_never_scored_as_lines(capsys):
    Path("ref.txt").write_text("image,caption\na.jpg,A boat.\n")
    Path("hyp.txt").write_text("image,caption\na.jpg,A ship.\n")
    assert read_predictions(Path("hyp.txt"), Path("ref.txt")) == {"a.jpg": (["A boat."], "A ship.")}
    for name, text in {"tabs.txt": "a.jpg\tA boat.\n", "other.csv": "id,text\n1,A boat.\n"}.items():
        Path(name).write_text(text)
        assert "no header" in refusal(capsys, metrics, name, "--references", name)
