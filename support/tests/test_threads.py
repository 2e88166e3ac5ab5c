"""PyTorch's threads sleep while they wait."""

from pathlib import Path

import pytest

from support.tests.helpers import (
    finish,
    in_scratch_folder,  # noqa: F401
    start,
)


@pytest.mark.slow
@pytest.mark.parametrize("module", ["training", "goodnews", "visualnews", "experiments.plus"])
@pytest.mark.parametrize("own", [None, "ACTIVE"])
def test_threads_are_told_to_sleep_before_torch_loads_unless_the_user_chose(
    monkeypatch, module, own
):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    Path("torch.py").write_text("import os; print(os.environ['OMP_WAIT_POLICY']); exit()")
    out, _ = finish(start("-c", f"import {module}", env={"OMP_WAIT_POLICY": own} if own else {}))
    assert out.strip() == (own or "PASSIVE")
