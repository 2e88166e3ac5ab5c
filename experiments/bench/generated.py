"""Random corpora at the papers' sizes, for timing. Nothing can be learnt from them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

from data import FORMAT, SAMPLE, TOKEN, Parts, Text, digest
from support.corpus.prepared import Corpus, open_prepared
from support.corpus.shards import write_header
from support.files import json_line, write_json, writing


def _texts(rng: np.random.Generator, lengths: np.ndarray, words: int, named: float) -> Text:
    """Texts end to end: words by Zipf's law, sentences of about 24 tokens, and two-word entities
    that start at a share `named` of the places. Articles repeat their entities, as real ones do."""
    tokens = np.zeros(int(lengths.sum()), TOKEN)
    tokens["word"] = (words + 1.0) ** rng.random(len(tokens)) - 1
    tokens["space"] = True
    tokens["sentence"] = rng.random(len(tokens)) < 1 / 24
    firsts = np.cumsum(lengths) - lengths
    tokens["sentence"][firsts] = True
    starts = 2 * np.flatnonzero(rng.random(len(tokens) // 2) < 2 * named)
    starts = starts[~tokens["sentence"][starts + 1]]
    name = 7919 * np.searchsorted(firsts, starts, "right") + 2 * rng.integers(40, size=len(starts))
    for offset in (0, 1):
        tokens["word"][starts + offset] = (name + offset) % words
        tokens["tag"][starts + offset] = 1 + name % 5
    tokens["entity"][starts] = True
    return tokens


def write_corpus(
    folder: Path, samples: int, words: int = 35_000, image_dim: int = 0, held_out: float = 0.09
) -> Corpus:
    """A prepared folder with GoodNews's proportions: 1.8 images to an article, articles of
    500 ± 150 tokens and captions of 16 ± 7. Images are random features of 49 × `image_dim`."""
    rng = np.random.default_rng(0)
    articles = max(1, int(samples / 1.8))
    article_lengths = rng.normal(500, 150, articles).clip(50, 2000).astype(np.int64)
    caption_lengths = rng.normal(16, 7, samples).round().clip(2, 31).astype(np.int64)
    ends = np.cumsum(np.concatenate([[0], article_lengths, caption_lengths]))
    with writing(folder / "tokens.npy") as file:
        write_header(file, TOKEN, (int(ends[-1]),))
        for lengths, named in ((article_lengths, 0.07), (caption_lengths, 0.0)):
            for first in range(0, len(lengths), 2000):
                file.write(_texts(rng, lengths[first : first + 2000], words, named).tobytes())
    spans = np.stack([ends[:-1], ends[1:]], 1)
    table = np.zeros(samples, SAMPLE)
    table["article"] = spans[np.arange(samples) % articles]
    table["caption"] = spans[articles:]
    held = int(samples * held_out / 2)
    table["split"] = np.repeat([0, 1, 2], [samples - 2 * held, held, held])
    with writing(folder / "records.jsonl") as file:
        for i in range(samples):
            start = file.tell()
            record = {"id": str(i), "caption": f"w{i % 99}", "image": ""}
            table["record"][i] = start, start + file.write(json_line(record))
    np.save(folder / "samples.npy", table)
    np.save(folder / "vectors.npy", rng.standard_normal((words, 300), np.float32))
    if image_dim:
        features = rng.random((samples, 49, image_dim), np.float32)
        np.save(folder / "features.npy", features.astype(np.float16))
    write_json(folder / "lexicon.json", [f"w{i}" for i in range(words)])
    resnet = "random" if image_dim else ""
    parts = Parts(
        spacy="",
        vectors="",
        vectors_id="random",
        resnet=resnet,
        resnet_id=resnet,
        image_size=224 if image_dim else 0,
        image_dim=image_dim,
    )
    info = {"format": FORMAT, "name": "generated", "digest": digest(samples, words, image_dim)}
    splits = {"train": samples - 2 * held, "val": held, "test": held}
    summary = {"synthetic": True, "parts": parts, "splits": splits, "skipped": {}, "sources": [""]}
    write_json(folder / "corpus.json", info | summary)
    return open_prepared(folder)


def with_photos(corpus: Corpus, folder: Path, resnet: str = "resnet152") -> Corpus:
    """The same for live features: a JPEG of 384 × 256 as every photo, and an untrained ResNet."""
    noise = np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((384, 256)).save(folder / "photo.jpg", quality=90)
    network = torchvision.models.get_model(resnet, zero_init_residual=True)  # or it overflows
    torch.save(network.state_dict(), folder / "resnet.pt")
    parts = corpus.parts.copy()
    parts["resnet"] = str(folder / "resnet.pt")
    return replace(corpus, features=None, parts=parts, new_photo=str(folder / "photo.jpg"))
