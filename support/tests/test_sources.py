"""The cache never serves a stale corpus."""

import json
import os
import shutil
from pathlib import Path

import filelock
import pytest

import data
from data import prepare
from support.base.messages import UserError
from support.reading import sources
from support.reading.sources import preparing_code
from support.tests.helpers import (
    ROW,
    SMALL_IMAGES,
    demo_source,
    files_run_by,
    finish,
    in_scratch_folder,  # noqa: F401
    photo,
    program_copy,
    start,
    write_rows,
)


def test_a_source_keeps_the_digest_that_stored_runs_have_recorded():
    source = Path(__file__).with_name("fixtures") / "v1-eeb0ae2" / "news.jsonl"
    assert data.prepare(source).info["digest"] == "25569ffb034af49c"


def test_a_prepared_cache_needs_no_lock(monkeypatch):
    source = write_rows("a.jsonl", [ROW])
    folder = data.prepare(source).folder
    monkeypatch.setattr(filelock, "FileLock", None)  # as on a disk that cannot be written
    assert data.prepare(source).folder == folder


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


@pytest.mark.slow
def test_an_edit_to_load_spacy_is_not_hidden_by_the_cache(capsys):
    source = write_rows("a.jsonl", [{"caption": "Ann Lee", "article": "Ann Lee left Rome."}])
    before = prepare(source)
    edit = (
        "support/base/spacy_pipelines.py",
        '["tok2vec", "tagger",',
        '["ner", "tok2vec", "tagger",',
    )
    out, _ = finish(start(program_copy(edit) / "data.py", "prepare", source, "--json"))
    after = prepare(json.loads(out)["out"])
    assert before.entities(0, "article") and not after.entities(0, "article")
    assert "was prepared by other code" in capsys.readouterr().err


@pytest.mark.parametrize(
    "file, old, new, is_new",
    [
        ("data.py", "fraction >= 0.95", "fraction >= 0.9", True),
        ("support/reading/cleaning.py", '"NFC"', '"NFKC"', True),
        ("support/reading/photos.py", '"white"', '"black"', True),
        ("support/reading/photos.py", "Check --images.", "See --images.", False),
        ("support/collecting/pages.py", "SIDE = 256", "SIDE = 300", False),
    ],
)
def test_only_an_edit_that_can_change_a_folder_prepares_again(monkeypatch, file, old, new, is_new):
    before = preparing_code()
    monkeypatch.setattr(sources, "ROOT", program_copy((file, old, new)))
    assert (preparing_code.__wrapped__() != before) == is_new


def test_every_file_that_prepare_runs_is_hashed_or_only_reads_or_writes():
    source = write_rows("a.jsonl", [ROW | {"image": photo("a.png", "blue")}])
    ran = files_run_by(lambda: prepare(source, "out", **SMALL_IMAGES))
    others = {Path(name).stem for name in ran - set(sources.PREPARING_FILES)}
    readers = "text_files tables columns layouts articles records"  # their records are hashed
    plumbing = "messages files devices workers preparation sources"
    assert others == {*readers.split(), *plumbing.split()}
