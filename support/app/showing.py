"""`data.py show`: one sample, from its text to the ids that a model learns."""

import data
from data import BOS, EOS, Text, Vocabulary, common_words, count_words, spell
from metrics import UserError, printable
from support.corpus.prepared import Corpus


def _find(corpus: Corpus, name: str | None) -> int:
    for index in range(len(corpus.samples)):
        if name in (None, corpus.record(index)["id"]):
            return index
    example = corpus.record(0)["id"]
    raise UserError(f"{corpus.title} has no sample {name!r}. Give an id such as {example!r}.")


def _entities(text: Text, corpus: Corpus) -> str:
    found = [f"{e.text} ({e.tag})" for e in data.entities(text, corpus.lexicon)]
    return ", ".join(found) or "none"


def show(corpus: Corpus, name: str | None) -> str:
    """The sample with this id, or the first."""
    index = _find(corpus, name)
    record = corpus.record(index)
    [split] = [split for split in corpus.info["splits"] if index in corpus.split(split)]
    rows = [("id", f"{record['id']}, in {split}"), ("image", record["image"] or "none")]
    if len(headline := corpus.text(index, "headline")):
        rows.append(("headline", spell(headline, corpus.lexicon)))
    for number, sentence in enumerate(data.sentences(corpus.text(index, "article")), 1):
        rows.append((f"sentence {number}", spell(sentence, corpus.lexicon)))
        if sentence["entity"].any():
            rows.append(("  entities", _entities(sentence, corpus)))

    caption = corpus.text(index, "caption")
    template = data.template(caption, corpus.lexicon)
    counts = count_words(corpus, "caption", in_entities=False)
    vocabulary = Vocabulary(common_words(corpus.lexicon, counts, 4, len(counts)))
    ids = [BOS, *vocabulary.encode(template).tolist(), EOS]
    rows += [
        ("caption", record["caption"]),
        ("  tokens", " | ".join(corpus.lexicon[word] for word in caption["word"])),
        ("  entities", _entities(caption, corpus)),
        ("  template", " ".join(template)),
        ("  ids", f"{ids}, in GoodNews's vocabulary of words seen 4 times or more"),
        ("  read back", " ".join(vocabulary.decode(ids))),
    ]
    return "\n".join(f"{label:<13}{printable(value)}" for label, value in rows)
