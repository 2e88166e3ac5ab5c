"""COCO's tokeniser."""

import shutil

import pytest

from support.base.treebank import treebank_words
from support.tests.helpers import (
    in_scratch_folder,  # noqa: F401
    needs,
)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="COCO's tokeniser needs Java")
def test_the_coco_protocol_splits_words_as_cocos_tokeniser_does():
    needs("pycocoevalcap")
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    texts = [
        "Dr. Lee’s well-earned £3.5m win (U.S. Open), in the 1990s.",
        "“We don’t know,” said R&B star Bo Lind – and they cannot: 1,000 fans/friends left!",
    ]
    theirs = PTBTokenizer().tokenize({n: [{"caption": text}] for n, text in enumerate(texts)})
    assert [[" ".join(treebank_words(text))] for text in texts] == list(theirs.values())
