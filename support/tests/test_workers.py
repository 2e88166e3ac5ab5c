"""Processes that load batches."""

import os
import pickle
import shutil

import numpy as np
import pytest
import torch

import data
import goodnews
from support.base.messages import UserError
from support.base.workers import default_workers
from support.tests.helpers import (
    CPU,
    both_models,
    demo_corpus,
    in_scratch_folder,  # noqa: F401
    patch_everywhere,
    run,
    train_arguments,
    trained,
    weights,
)


@both_models
def test_loader_processes_give_the_same_batches_and_do_not_copy_the_corpus(paper):
    corpus, model = demo_corpus(), paper.load(trained(paper), "cpu")
    assert len(pickle.dumps(corpus)) < corpus.vectors.nbytes / 10
    batches = [np.arange(4), np.arange(4, 9)]
    collate = model.collate(corpus)
    size = len(pickle.dumps(collate))
    loaded = data.Loader(corpus, pickle.loads(pickle.dumps(collate)), CPU, False, workers=1)
    torch.testing.assert_close(list(loaded(batches)), [collate(batch) for batch in batches])
    assert len(pickle.dumps(collate)) == size  # it keeps no encoded articles


def _fail(_):
    raise UserError("photo.jpg: missing image.")


def test_a_mistake_found_by_a_loader_process_is_still_one_line():
    with pytest.raises(UserError, match=r"^photo.jpg: missing image.$"):
        list(data.Loader(demo_corpus(), _fail, CPU, False, workers=1)([np.arange(1)]))


def test_workers_start_once_for_training_and_once_for_validation(monkeypatch):
    unbroken, started, start_workers = (
        trained(goodnews),
        [],
        torch.utils.data.DataLoader._get_iterator,
    )

    def noting(loader):
        started.append(loader.num_workers)
        return start_workers(loader)

    monkeypatch.setattr(torch.utils.data.DataLoader, "_get_iterator", noting)
    run(goodnews, *train_arguments("run", "--workers", 1))
    assert [workers for workers in started if workers] == [1, 1]
    torch.testing.assert_close(weights("run"), weights(unbroken), rtol=0, atol=0)


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="no /dev/shm")
@pytest.mark.parametrize(
    "cores, megabytes, expected", [(64, 64, 1), (64, 8, 0), (4, 8000, 3), (64, 8000, 15)]
)
def test_the_default_workers_fit_the_cores_and_shared_memory(
    monkeypatch, cores, megabytes, expected
):
    usage = shutil.disk_usage(".")._replace(free=megabytes * 2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    patch_everywhere(monkeypatch, "cores", lambda: cores)
    features = torch.empty(32, 49, 2048, dtype=torch.half)  # GoodNews's batch: 6.4 MB
    assert default_workers((features, None)) == expected
