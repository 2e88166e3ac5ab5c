"""Annotation on several cores, stopped and started again."""

import signal
from pathlib import Path

import pytest

import data
from data import prepare
from support.reading.shards import read_shard
from support.tests.helpers import (
    RESNET,
    demo_source,
    finish,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    posix_only,
    start,
    wait_for,
    write_rows,
)


@pytest.mark.slow
def test_a_script_with_no_main_guard_prepares_where_workers_are_spawned():
    script = f"""
import types, data
from support.reading import shards
shards.sys = types.SimpleNamespace(platform="darwin")
shards.cores = lambda: 2
shards.SHARD = 30
data.main(["prepare", {str(demo_source())!r}, "--out", "out", *map(str, {RESNET})])
"""
    Path("script.py").write_text(script)
    assert "No workers start" in finish(start("script.py"))[1] and Path("out/corpus.json").exists()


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
        patch_everywhere(patch, "read_shard", look_then_read)
        corpus = prepare("a.jsonl", "out")
    assert kept.items() < reused.items()
    assert [data.spell(corpus.text(n, "article"), corpus.lexicon) for n in range(1100)] == [
        row["article"].strip() for row in rows
    ]
