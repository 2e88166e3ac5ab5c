"""What changes a digest of code."""

from pathlib import Path

from support.base.digests import code_digest
from support.tests.helpers import in_scratch_folder  # noqa: F401


def test_indentation_changes_a_digest_and_layout_does_not():
    digests = []
    for source in ("if a:\n b\n c", "if (a):\n    b  # !\n\n    c\n", "if a:\n b\nc"):
        Path("a.py").write_text(source)
        digests.append(code_digest(Path("a.py")))
    assert digests[0] == digests[1] != digests[2]
