"""Tables as people really save them read as clean ones do, or are refused with the cause."""

import csv
import gzip
import random
import re
import sys
import time
from pathlib import Path

import pytest

import data
import metrics
from support.base.messages import UserError
from support.reading.records import read_records
from support.tests.helpers import (
    ENCODINGS,
    FORMS,
    RECORDS,
    ROW,
    all_records,
    as_csv,
    fields_in,
    in_scratch_folder,  # noqa: F401
    lines,
    needs,
    photo,
    records_in,
    refusal,
)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_format_encoding_and_line_end_reads_alike(name, encoding):
    for end in ("\n", "\r\n", "\r"):
        is_an_old_mac = (encoding, end) == ("cp1252", "\r")  # as Excel saves "Macintosh" CSV
        content = FORMS[name]().replace("\n", end).encode("macroman" if is_an_old_mac else encoding)
        assert (
            records_in(name, content) == records_in(f"{name}.gz", gzip.compress(content)) == RECORDS
        )


@pytest.mark.parametrize("seed", range(10))
def test_random_cells_survive_every_format(seed):
    rng = random.Random(seed)
    pieces = [*"abc ,;\t\"'\\{}[]|é“😀中", "\n", "\n\n", "caption", "\u2028"]

    def cell():
        return (
            "x" * rng.randint(0, 1)
            + "".join(rng.choices(pieces, k=rng.randint(0, 12))).strip()
            + "y"
        )

    rows = [
        {"id": str(i), "caption": cell(), "article": cell(), "split": "test"} for i in range(30)
    ]
    for name, write in FORMS.items():
        assert records_in(name, write(rows).encode(rng.choice(ENCODINGS[:3]))) == rows


def test_titles_blank_rows_and_untidy_headers_are_passed_over():
    body = as_csv(header=[" ID", "Caption ", "ARTICLE", "Split"])
    assert records_in("a.csv", f"[draft] My captions, 2020\n\n,,,\n{body},,,\n\n \n") == RECORDS
    assert (
        records_in("a.csv", "sep=;\n" + as_csv(delimiter=";") + as_csv(delimiter=";"))
        == RECORDS * 2
    )
    assert (
        records_in(
            "a.jsonl", "\n\n" + lines().replace("\n", "\n \n").replace('"caption"', '"Caption"')
        )
        == RECORDS
    )
    Path("b.csv").write_text("Caption,Article,Article ID\na,b,12")
    assert next(read_records(Path("b.csv"))).article_id == "12"


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks():
    rows = records_in(
        "a.tsv", 'caption\tarticle\n"Stop," she said\tOne\n"Never closed\tTwo\nc\tThree\n'
    )
    assert [row["caption"] for row in rows] == ['"Stop," she said', '"Never closed', "c"]


def test_an_article_may_pass_the_csv_modules_default_limit():
    rows = [RECORDS[0] | {"article": "word " * 40_000 + "end"}]
    assert records_in("a.csv", as_csv(rows)) == rows


@pytest.mark.parametrize(
    "content, words",
    [
        ("caption,article,Caption\na,b,c", "ambiguous: two columns are called 'caption'"),
        ('{"train": [], "test": []}', "ambiguous: it has 2 lists"),
        ("title,words\na,b", "Name the columns caption and article"),
        ('[{"caption": "a",\n "article": ', "line 2"),
        ("", "is empty"),
        (b"PK\3\4\24\0\6\0\b\0\0\0!\0" + bytes(range(256)), "not a text file"),
        (gzip.compress(lines().encode())[:-20], "damaged gzip"),
    ],
)
def test_a_file_that_cannot_be_read_gets_one_line(capsys, content, words):
    Path("news").write_bytes(content.encode() if isinstance(content, str) else content)
    assert words in refusal(capsys, data, "prepare", "news")


def test_a_stray_comma_costs_one_csv_row():
    first, second = records_in("a.csv", 'caption,article\nc,Three, too many\n"d",Four\n')
    assert (first, second["caption"]) == ("more cells than the header has", "d")


@pytest.mark.parametrize(
    "name, start, piece",
    [("a.jsonl", '{"caption": "', "a"), ("a.csv", 'caption,article\na,"', "a" * 99 + "\n")],
    ids=["one line", "many lines"],
)
def test_a_record_past_the_limit_is_refused(name, start, piece):
    with pytest.raises(UserError, match="over 16 MB"):
        records_in(name, start + piece * (17 * 2**20 // len(piece)) + '"')


@pytest.mark.parametrize("depth", [*range(900, 1001, 10), 1_000_000])
def test_deeply_nested_json_is_refused_in_one_line(capsys, depth):
    nested = "[" * depth + "]" * depth
    Path("a.json").write_text(f'[{{"caption": {nested}, "article": "A", "image": {nested}}}]')
    assert re.search("too deep|wrong type", refusal(capsys, data, "prepare", "a.json"))
    assert refusal(capsys, metrics, "a.json")
    assert refusal(capsys, metrics, "a.json", "--references", "a.json")


def test_parquet_with_its_images_inside():
    parquet = needs("pyarrow.parquet")
    picture = Path(photo("a.png")).read_bytes()
    rows = [ROW | {"image": {"bytes": picture, "path": "elsewhere.png"}}]
    parquet.write_table(needs("pyarrow").Table.from_pylist(rows), "a.parquet")
    [(caption, image)] = fields_in("a.parquet", "caption", "image")
    assert caption == "A pier" and Path(image).read_bytes() == picture


def test_a_workbook_and_the_line_that_names_its_extra(capsys, monkeypatch):
    book = needs("openpyxl").Workbook()
    for row in (["My captions"], [], ["ID", *ROW], [7, *ROW.values()]):
        book.active.append(row)
    book.save("a.xlsx")
    assert fields_in("a.xlsx", "id", *ROW) == [("7", *ROW.values())]
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert "pip install openpyxl" in refusal(capsys, data, "prepare", "a.xlsx")


def test_a_tsv_of_quotation_marks_takes_linear_time():
    Path("a.tsv").write_text("caption\tarticle\n" + '"Open\tAnn left.\n' * 5000)
    started = time.process_time()
    assert fields_in("a.tsv") == [('"Open', "Ann left.")] * 5000
    assert time.process_time() - started < 5


@pytest.mark.parametrize("missing", ["NA", "N/A", "NULL", "\\N", "nan", "None", "#N/A", "#REF!"])
def test_a_missing_value_is_blank_in_every_column(missing):
    rows = [[missing] * 5, ["#WINNING!", "NA won.", "Nan", "7", "test"]]
    lines = ["caption,article,headline,article_id,split", *map(",".join, rows)]
    Path("news.csv").write_text("\n".join(lines))
    found = [
        [r.caption, r.article, r.headline, r.article_id, r.split] for r in all_records("news.csv")
    ]
    assert found == [[""] * 5, rows[1]]


def test_quotation_marks_that_spark_escapes_with_a_backslash():
    Path("news.csv").write_text('caption,article\n"The \\"Tern\\"","\\"Go,\\" she said."\n')
    assert [(r.caption, r.article) for r in all_records("news.csv")] == [
        ('The "Tern"', '"Go," she said.')
    ]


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
        all_records("news.csv")


@pytest.mark.parametrize("columns", [("caption", "article"), ("article", "caption")])
def test_paragraphs_are_not_taken_for_merged_rows(columns):
    articles = [f'Ann, {n}, left.\nIt cost 1,000m, or so. "Yes," she said.' for n in range(20)]
    articles += ["Good morning,\nIt rained.", "Ann left.\nIt rained,and she came back."]
    with open("news.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({"caption": "A boat.", "article": article} for article in articles)
    assert [record.article for record in all_records("news.csv")] == articles
