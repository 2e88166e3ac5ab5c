"""Loading a pretrained language model, from huggingface.co or a folder, with `transformers`."""

import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from support.base.messages import UserError, extra


def library() -> Any:
    transformers = extra("transformers", "transformers", "A pretrained language model")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def located(name: str) -> str:
    """A folder by its full path, so that a run opens from any working folder."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def _refusal(name: str, cause: object) -> UserError:
    reason = str(cause).partition("\n")[0][:150]
    return UserError(
        f"Cannot load {name} ({reason}). A new run needs a whole model with its tokeniser. For a "
        "trained run, put that folder or a link to it back in this place."
    )


def _load(kind: str, name: str, **options: Any) -> Any:
    loader = getattr(library(), kind)
    if os.path.isabs(name) and not os.path.isdir(name):
        raise _refusal(name, "there is no such folder")
    try:
        return loader.from_pretrained(name, **options)
    except Exception as error:  # a damaged file can fail in many ways
        raise _refusal(name, error) from None


@cache
def sizes(name: str) -> Any:
    return _load("AutoConfig", name)


@cache
def tokeniser(name: str) -> Any:
    found = _load("AutoTokenizer", name, split_special_tokens=True)  # "</s>" in a text is text
    if not 256 < len(found) <= sizes(name).vocab_size:  # with no files, it has a few special tokens
        raise _refusal(name, f"its tokeniser has {len(found):,} tokens, so it is not this model's")
    return found


def network(kind: str, name: str, **options: Any) -> Any:
    """`transformers` would fill in missing weights at random."""
    model, report = _load(kind, name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise _refusal(name, f"it lacks weights such as {missing[0]}")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise _refusal(name, "its weights are not finite")
    return model


def spell_out(name: str, ids: Sequence[int]) -> str:
    """Bytes that make no whole character are dropped."""
    text = tokeniser(name).decode(ids, clean_up_tokenization_spaces=False)
    return " ".join(text.replace("\ufffd", "").split())
