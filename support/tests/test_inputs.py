"""Files as people really bring them: ordinary ones read as clean ones, bad records are reported."""

import codecs
import csv
import gzip
import io
import json
import random
import re
import shutil
import struct
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import data
import goodnews
import metrics
from support.base.digests import digest
from support.base.messages import UserError
from support.base.text_files import decode
from support.reading.articles import read_article
from support.reading.cleaning import clean
from support.reading.photos import open_image
from support.reading.records import read_records
from support.tests.helpers import (
    TINY,
    both_models,
    demo_source,
    in_scratch_folder,  # noqa: F401
    real_data,
    refusal,
    run,
    run_json,
    text_corpus,
    trained,
    write_rows,
)

ROWS = [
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
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]


def table(rows=ROWS, delimiter=",", header=None):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FORMS = {
    "a.jsonl": lines,
    "lines.json": lines,
    "a.json": lambda rows=ROWS: json.dumps(rows, indent=1, ensure_ascii=False),
    "a.csv": table,
    "semicolons.csv": lambda rows=ROWS: table(rows, ";"),
    "a.tsv": lambda rows=ROWS: table(rows, "\t"),
}


def read(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    records = read_records(Path(name))
    return [r.problem or {key: getattr(r, key) for key in ROWS[0]} for r in records]


def prepare(capsys, source, *more):
    return run_json(capsys, data, "prepare", source, *RESNET, *more)


# ---- Tables ---------------------------------------------------------------------------------


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_format_encoding_and_line_end_reads_alike(name, encoding):
    for end in ("\n", "\r\n", "\r"):
        content = FORMS[name]().replace("\n", end).encode(encoding)
        assert read(name, content) == read(f"{name}.gz", gzip.compress(content)) == ROWS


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
        assert read(name, write(rows).encode(rng.choice(ENCODINGS[:3]))) == rows


def test_titles_blank_rows_and_untidy_headers_are_passed_over():
    body = table(header=[" ID", "Caption ", "ARTICLE", "Split"])
    assert read("a.csv", f"[draft] My captions, 2020\n\n,,,\n{body},,,\n\n \n") == ROWS
    assert read("a.csv", "sep=;\n" + table(delimiter=";") + table(delimiter=";")) == ROWS * 2
    assert (
        read("a.jsonl", "\n\n" + lines().replace("\n", "\n \n").replace('"caption"', '"Caption"'))
        == ROWS
    )
    Path("b.csv").write_text("Caption,Article,Article ID\na,b,12")
    assert next(read_records(Path("b.csv"))).article_id == "12"


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks():
    rows = read("a.tsv", 'caption\tarticle\n"Stop," she said\tOne\n"Never closed\tTwo\nc\tThree\n')
    assert [row["caption"] for row in rows] == ['"Stop," she said', '"Never closed', "c"]


def test_an_article_may_pass_the_csv_modules_default_limit():
    rows = [ROWS[0] | {"article": "word " * 40_000 + "end"}]
    assert read("a.csv", table(rows)) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_in_two_encodings_is_refused(name):
    first = FORMS[name]([ROWS[0] | {"article": "Zoë Muñoz met André in Malmö."}])
    with pytest.raises(UserError, match="not a text file in one encoding"):
        read(name, first.encode() + FORMS[name](ROWS[1:]).encode("cp1252"))


@pytest.mark.parametrize(
    "text",
    [
        "One-Dimensional\xa0Motion",
        "The angle θ is 3 rad; Δθ is not.",
        "The town sold its old ferry for €40m, and bought a smaller one",
        "Ann in 北京 😀",
        "é",
        "£3",
        "{}",
    ],
)
def test_utf8_is_not_taken_for_another_encoding(text):
    assert decode(text.encode(), "a.txt") == text


def test_a_stray_nul_does_not_make_a_file_binary():
    assert read("a.csv", table().replace("train", "train\0")) == ROWS


def test_numeric_ids_and_other_names_for_splits():
    names = ["Train", "valid", "validation", " dev", "TEST", None]
    rows = [
        {"id": i or 0.0, "caption": "c", "article": "a", "split": s} for i, s in enumerate(names)
    ]
    found = read("a.jsonl", lines(rows))
    assert [row["id"] for row in found] == list("012345")
    assert [row["split"] for row in found] == ["train", "val", "val", "val", "test", ""]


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


def test_a_folder_with_two_tables_is_ambiguous(capsys):
    write_rows("a.jsonl", ROWS), write_rows("b.jsonl", ROWS)
    assert "ambiguous: it holds a.jsonl, b.jsonl" in refusal(capsys, data, "prepare", ".")


def vectors(content, *words):
    Path("v.txt").write_bytes(content)
    corpus = replace(text_corpus(("a", "b")), lexicon=list(words))
    return data.with_vectors(corpus, Path("v.txt")).vectors.tolist()


def test_a_vector_file_with_a_header_and_words_that_are_or_hold_spaces():
    text = "\ufeff2 2\r\ncafé 1 2\r\n  7 7\r\n\xa0 8 8\r\n. . . 9 9\r\n. 3 4\r\n\r\n"
    assert vectors(text.encode(), "Café", "zzz", ".") == [[1, 2], [0, 0], [3, 4]]


@pytest.mark.parametrize("line", [b"cat 1", b"cat 1 x", b"cat 1 nan"])
def test_a_broken_vector_file_names_its_line(line):
    with pytest.raises(UserError, match="line 2"):
        vectors(b"dog 1 2\n" + line, "cat")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_article_in_any_encoding(encoding):
    Path("story.txt").write_bytes("José García’s boat won.\r\n".encode(encoding))
    assert read_article(Path("story.txt")) == "José García’s boat won.\n"


# ---- The two releases -----------------------------------------------------------------------


def photo(path, colour="red", size=(40, 30)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return str(path)


def test_the_goodnews_layout_with_its_splits_and_one_annotation_an_article(capsys):
    article = {
        "article": "Ann left Rome.",
        "headline": {"main": "Gone"},
        "images": {"0": "One", "1": "Two", "2": "\n"},
    }
    Path("article+caption.json").write_text(json.dumps({"abc": article}))
    Path("img_splits.json").write_text('{"abc_0": "test", "abc_1": "train", "abc_2": "val"}')
    for key in "012":
        photo(f"resized/abc_{key}.jpg")
    result = prepare(capsys, ".", "--out", "out")
    assert result == {
        "out": str(Path("out").resolve()),
        "kept": 2,
        "skipped": {"blank caption": 1},
        "splits": {"train": 1, "val": 0, "test": 1},
    }
    corpus = data.prepare("out")
    assert data.spell(corpus.text(1, "headline"), corpus.lexicon) == "Gone"
    assert corpus.tokens["word"].tolist().count(corpus.lexicon.index("Rome")) == 1


def test_the_visual_news_layout_keeps_images_of_the_same_name_apart(capsys):
    rows = []
    for n, colour in enumerate(("red", "blue", "green")):
        Path(f"{n}.txt").write_text(f"Story {n}.")
        image = photo(f"{colour}/001.jpg", colour).replace("/", "\\")
        rows.append(
            {
                "id": n,
                "caption": "A wall",
                "source": colour,
                "image_path": image,
                "article_path": f"./{n}.txt",
            }
        )
    Path("2.txt").unlink()
    Path("data.json").write_text(json.dumps(rows))
    assert prepare(capsys, "data.json", "--out", "out")["skipped"] == {"missing article": 1}
    corpus = data.prepare("out")
    assert (
        corpus.info["sources"] == ["red", "blue"]
        and (corpus.features[0] != corpus.features[1]).any()
    )


@pytest.mark.slow
def test_real_excerpts_of_both_releases(capsys):
    result = prepare(capsys, real_data("goodnews-excerpt"))
    assert (result["kept"], result["skipped"]) == (10, {"blank caption": 2})
    result = prepare(capsys, real_data("visualnews-excerpt/origin"))
    assert (result["kept"], result["skipped"]) == (1, {"missing article": 3})


def test_splits_follow_the_article_and_are_never_empty():
    groups = [digest(n) for n in range(5000)]
    splits = data.assign_splits(groups * 2, [""] * 10_000)
    assert splits[:5000] == splits[5000:]
    assert [splits.count(name) / 100 for name in ("train", "val", "test")] == pytest.approx(
        [91, 4, 5], abs=1
    )
    for first in range(200):
        assert set(data.assign_splits(groups[first : first + 3], [""] * 3)) == {
            "train",
            "val",
            "test",
        }
    assert data.assign_splits(["0a", "0a"], ["test", ""]) == ["test", "test"]


def test_one_article_id_or_one_text_stays_on_one_side():
    rows = [
        {"caption": "c", "article": f"Part {n} of {n // 4}.", "article_id": n // 4}
        for n in range(12)
    ]
    rows += [row | {"article_id": f"copy {n}"} for n, row in enumerate(rows)]
    splits = data.prepare(write_rows("a.jsonl", rows)).samples["split"].reshape(2, 3, 4)
    assert sorted(sorted(set(splits[:, n].flat)) for n in range(3)) == [[0], [1], [2]]


# ---- Images ---------------------------------------------------------------------------------


def odd_images():
    """Files that all show the same thing: dark grey on the left, white on the right."""
    grey = np.full((32, 48), 255, np.uint8)
    grey[:, :24] = 64
    plain = Image.fromarray(grey)
    clear = Image.fromarray(np.dstack([grey * 0 + 64] * 3 + [(grey == 64) * np.uint8(255)]))
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    plain.save("grey.jpg")
    plain.convert("P").save("palette.png")
    clear.save("transparent.png")
    clear.save("transparent.gif")
    plain.convert("CMYK").save("cmyk.jpg")
    Image.fromarray(grey.astype(np.uint16) * 257).save("sixteen.png")
    plain.save("modern.webp", lossless=True)
    plain.transpose(Image.Transpose.ROTATE_90).save("rotated.jpg", exif=exif)
    # The same, beside a tag of the wrong type: the picture's width, as text.
    entries = struct.pack(">HHI4sHHIHH", 256, 2, 4, b"abc\0", 0x0112, 3, 1, 6, 0)
    mistyped = b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)
    plain.transpose(Image.Transpose.ROTATE_90).save("mistyped.jpg", exif=mistyped)
    plain.save("broken-exif.jpg", exif=b"Exif\0\0MM\0*\xff\xff")
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "a" * 2**21, zip=True)
    plain.save("long-notes.png", pnginfo=notes)
    plain.resize((2, 1), Image.Resampling.NEAREST).save("tiny.png")
    plain.resize((6000, 3), Image.Resampling.NEAREST).save("wide.png")
    plain.save("really-a-png.jpg", "PNG")
    return sorted(path.name for path in Path().iterdir())


def test_every_kind_of_image_shows_the_same_picture():
    for name in odd_images():
        pixels = data.crop(open_image(name)).float()
        assert pixels.shape == (224, 224, 3)
        assert (pixels[:, :20] - 64).abs().max() < 6 and pixels[:, -20:].min() > 249, name


def test_a_photo_that_is_already_open_is_turned_and_the_callers_is_not():
    odd_images()
    with Image.open("rotated.jpg") as image:
        assert (open_image(image).size, image.size) == ((48, 32), (32, 48))


@pytest.mark.slow
@both_models
def test_every_kind_of_image_trains_and_captions(capsys, paper):
    names = odd_images()
    write_rows(
        "a.jsonl", [{"caption": "A grey wall", "article": f"Wall {n}.", "image": n} for n in names]
    )
    run(paper, "train", "--data", "a.jsonl", *TINY, *RESNET, "--features", "live", "--epochs", 1)
    assert "14 samples" in capsys.readouterr().err
    Path("story.txt").write_text("Ann Lee left Rome.")
    for name in names:
        assert "caption" in run_json(
            capsys, paper, "caption", "--article", "story.txt", "--image", name
        )


# ---- Text -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "raw, cleaned",
    [
        (
            '<p class="x">One <a href="/?a=1&b=2">link</a>.</p><p>Two<br/>three</p>',
            "One link.\n\nTwo\n\nthree",
        ),
        ("<script>if (a<b) go()</script><!-- note -->Text", "Text"),
        ('<script>go("<!--")</script>Text<!-- note -->', "Text"),
        ("Fish &amp; chips &#8364;3&nbsp;each, R&D&notes", "Fish & chips €3 each, R&D&notes"),
        ("3 < 5 and 7 > 2, a <b and c> d", "3 < 5 and 7 > 2, a <b and c> d"),
        ("Jose\u0301 and Jos\u00e9", "José and José"),
        ("👩\u200d🚀 北京 Москва مصر", "👩\u200d🚀 北京 Москва مصر"),
        ("a\u00a0b\u202fc\u200b co\u00adop\0", "a b c coop"),
        (
            "said Sunday.Investigators came in 2013.The end",
            "said Sunday. Investigators came in 2013. The end",
        ),
        ('died."I loved him."The end', 'died. "I loved him." The end'),
        ("U.S.Army, a Ph.D in 3.5, example.com", "U.S.Army, a Ph.D in 3.5, example.com"),
        ("He [the mayor [sic]] left [1].", "He the mayor left."),
        ("The [far right] and [left] lost [...] it", "The far right and left lost it"),
        ("[W]e saw boat[s] of Ruiz[the mayor]", "We saw boats of Ruiz the mayor"),
        ("“[Ana][Ruiz] won,[12]and left”", "“Ana Ruiz won, and left”"),
        ("One<figure><img><FIGCAPTION id=a><p>Ann</p></FIGCAPTION></figure>Two", "One\n\nTwo"),
        ("One<figure><figcaption>Ann, never closed</figure>Two", "One\n\nTwo"),
        ("Ann.Lee@post.test, www.Post.Test", "Ann.Lee@post.test, www.Post.Test"),
        ("hard\r\nwrapped\r\n \r\nnext", "hard wrapped\n\nnext"),
        ("<unk> <pad> <eos> PERSON_", "<unk> <pad> <eos> PERSON_"),
    ],
)
def test_cleaning(raw, cleaned):
    assert clean(raw) == cleaned


@pytest.mark.parametrize("seed", range(10))
def test_cleaning_keeps_every_word_and_is_stable(seed):
    rng = random.Random(seed)
    words = ["Zoë", "said.", "北京", "3", "<", ">", "&", "😀", "don’t", "PERSON_", '"Yes"']
    noise = [" ", "\u00a0", "\n", "\r\n\r\n", " <b>", "</p>", " [sic] ", "&nbsp;", "\t\ufeff"]
    for _ in range(50):
        kept = rng.choices(words, k=rng.randint(0, 12))
        raw = "".join(word + rng.choice(noise) for word in kept)
        cleaned = clean(unicodedata.normalize(rng.choice(["NFC", "NFD"]), raw))
        assert cleaned.split() == kept and clean(cleaned) == cleaned


@pytest.mark.parametrize("seed", range(10))
def test_insertion_fills_with_the_right_tag_and_repeats_only_when_it_must(seed):
    rng, tags = random.Random(seed), data.TAGS[:3]
    for _ in range(50):
        entities = [
            data.Entity(f"{t}{rng.randrange(3)}", t, n)
            for n, t in enumerate(rng.choices(tags, k=rng.randrange(7)))
        ]
        template = rng.choices(
            ["in", "PERSON_", *(data.Tag(f"{t}_") for t in tags)], k=rng.randrange(9)
        )
        filled = goodnews.insert(template, entities, goodnews.random_scores(entities, rng))
        slots = list(zip(template, filled, strict=True))
        assert all(new == old for old, new in slots if not isinstance(old, data.Tag))
        for tag in tags:
            names = {e.text for e in entities if e.tag == tag}
            used = [
                new and new.text
                for old, new in slots
                if isinstance(old, data.Tag) and old.name == tag
            ]
            assert set(used) <= (names or {""}) and len(set(used)) == min(
                len(used), max(1, len(names))
            )


def test_words_that_look_like_tags_or_special_tokens_stay_words():
    words = ["PERSON_", "<unk>", "<eos>", "<pad>"]
    vocabulary = data.Vocabulary(words)
    ids = vocabulary.encode(words)
    assert (
        ids.min() == data.FIRST_WORD
        and data.Vocabulary([]).encode(words).tolist() == [data.UNK] * 4
    )
    ann = data.Entity("Ann", "PERSON", 0)
    assert goodnews.insert(vocabulary.decode(ids), [ann], goodnews.torch.ones(4, 1)) == words


@pytest.mark.slow
@both_models
@pytest.mark.parametrize(
    "article",
    [
        "nothing is named here",
        "Rain.",
        "😀 北京 <eos> PERSON_",
        " ".join(f"Ann Lee left on day {n}." for n in range(200)),
    ],
    ids=["no entities", "one sentence", "other scripts", "200 sentences"],
)
def test_unusual_articles_are_captioned(paper, article):
    model = paper.load(trained(paper))
    model.output.bias.data[data.FIRST_TAG] += 3  # so that tags are written and must be dealt with
    result = paper.caption(model, article, demo_source() / "images" / "story00000_0.jpg")
    assert result.template and "PERSON_" not in result.caption
    assert all(entity["text"] in article for entity in result.entities)


# ---- Bad records ----------------------------------------------------------------------------


def test_each_bad_record_is_skipped_counted_and_listed(capsys):
    good = {
        "caption": "A wall",
        "article": "It stands.",
        "image": photo("good.jpg", size=(300, 300)),
    }
    Path("empty.jpg").touch()
    Path("cut.jpg").write_bytes(Path("good.jpg").read_bytes()[:-400])
    Image.new("1", (10_001, 10_000)).save("huge.png")
    bad = {
        "repeated record": {"id": 0},
        "missing image": {"image": "gone.jpg"},
        "empty image": {"image": "empty.jpg"},
        "truncated or unreadable image": {"image": "cut.jpg"},
        "image over 100 megapixels": {"image": "huge.png"},
        "blank caption": {"caption": " <br> [3] "},
        "blank article": {"article": None},
        "article over 500,000 characters": {"article": "a" * 500_001},
        "caption over 5,000 characters": {"caption": "a" * 5001},
        "unknown split name": {"split": "holdout"},
        "field of the wrong type": {"caption": {"text": "a"}},
    }
    rows = [good | {"id": n} | change for n, change in enumerate([{}, *bad.values()])]
    Path("a.jsonl").write_text(
        lines(rows) + '{"caption": "cut sh\n' + '{"a":' * 10**5 + "1" + "}" * 10**5
    )
    reasons = [*bad, "broken line", "JSON nested too deep"]
    result = prepare(capsys, "a.jsonl")
    assert (result["kept"], result["skipped"]) == (1, dict.fromkeys(reasons, 1))
    listed = map(json.loads, Path(result["out"], "skipped.jsonl").read_text().splitlines())
    assert [(row["where"], row["reason"]) for row in listed] == [
        (f"line {n}", r) for n, r in enumerate(reasons, 2)
    ]


def test_a_bad_record_does_not_use_up_its_id(capsys):
    Path("empty.jpg").touch()
    write_rows("a.jsonl", [ROWS[0] | {"image": name} for name in ("empty.jpg", photo("good.jpg"))])
    assert prepare(capsys, "a.jsonl")["skipped"] == {"empty image": 1}


def test_a_stray_comma_costs_one_csv_row():
    first, second = read("a.csv", 'caption,article\nc,Three, too many\n"d",Four\n')
    assert (first, second["caption"]) == ("more cells than the header has", "d")


def test_a_wrong_image_folder_is_named_and_nothing_is_written(capsys):
    shutil.copytree(demo_source(), "demo")
    Path("demo/images").rename("elsewhere")
    message = refusal(capsys, data, "prepare", "demo", "--out", "out", *RESNET)
    assert "'missing image', in 60 of 60" in message and "--images" in message
    assert not Path("out").exists()
    assert prepare(capsys, "demo", "--images", "elsewhere", "--limit", 5)["kept"] == 5


@pytest.mark.parametrize(
    "name, start, piece",
    [("a.jsonl", '{"caption": "', "a"), ("a.csv", 'caption,article\na,"', "a" * 99 + "\n")],
    ids=["one line", "many lines"],
)
def test_a_record_past_the_limit_is_refused(name, start, piece):
    with pytest.raises(UserError, match="over 16 MB"):
        read(name, start + piece * (17 * 2**20 // len(piece)) + '"')


@pytest.mark.parametrize("depth", [*range(900, 1001, 10), 1_000_000])
def test_deeply_nested_json_is_refused_in_one_line(capsys, depth):
    nested = "[" * depth + "]" * depth
    Path("a.json").write_text(f'[{{"caption": {nested}, "article": "A", "image": {nested}}}]')
    assert re.search("too deep|wrong type", refusal(capsys, data, "prepare", "a.json"))
    assert refusal(capsys, metrics, "a.json")
    assert refusal(capsys, metrics, "a.json", "--references", "a.json")


@pytest.mark.slow
@both_models
def test_caption_refuses_bad_files_in_one_line(capsys, paper):
    Path("story.txt").write_text("Ann left.")
    Path("blank.txt").write_bytes(codecs.BOM_UTF8 + b" \n")
    Path("long.txt").write_text("a " * 300_000)
    good = photo("good.jpg")
    for article, image, words in [
        ("gone.txt", good, "gone.txt does not exist"),
        ("blank.txt", good, "is blank"),
        ("long.txt", good, "500,000"),
        ("story.txt", "story.txt", "unreadable image"),
        ("story.txt", "gone.jpg", "missing image"),
        ("story.txt", "", "Give --image"),
    ]:
        assert words in refusal(
            capsys,
            paper,
            "caption",
            "--run",
            trained(paper),
            "--article",
            article,
            "--image",
            image,
        )
