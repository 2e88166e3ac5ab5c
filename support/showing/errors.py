"""`eval --errors`: why each entity of the references is, or is not, in the generated caption."""

import re
from collections import Counter
from collections.abc import Sequence

import metrics
from data import Caption, Corpus, Entity, Indices, Tag
from metrics import Mention
from support.base.aliases import Fields, TextFields
from support.base.messages import UserError
from support.decoding.names import with_full_names

CAUSES = {  # an entity gets the first of these that applies to it
    "right": "right",
    "not_in_article": "not in the article",
    "recogniser": "missed or mistagged by the NER model",
    "not_read": "past the part that the model reads",
    "no_slot": "no slot of that type written",
    "another_name": "another name chosen",
}


def name_pattern(name: str) -> re.Pattern[str]:
    """Finds a name as whole words, with either kind of quotation mark, as the scorer does."""
    spelling = re.sub('["“”]', '["“”]', re.sub("['‘’]", "['‘’]", re.escape(name)))
    return re.compile(rf"(?<!\w){spelling}(?!\w)")


def _recalled(wanted: Sequence[Mention], written: Sequence[Mention], protocol: str) -> list[bool]:
    """An entity is right if it adds to the scorer's own count, so that the two always agree."""
    counts = [
        metrics.entity_counts(wanted[:end], written, protocol)["ne_recall"][0]
        for end in range(len(wanted) + 1)
    ]
    return [after > before for before, after in zip(counts, counts[1:], strict=False)]


def _slots(caption: Caption, written: Sequence[Mention]) -> Counter[str]:
    """The places for a name of each type: the template's tags, and names written word by word."""
    slots = Counter(word.name for word in caption.words if isinstance(word, Tag))
    inserted = [name_pattern(word.text) for word in caption.filled if isinstance(word, Entity)]
    slots.update(tag for name, tag in written if not any(one.search(name) for one in inserted))
    return slots


def _take(name: str, pool: list[Mention]) -> str | None:
    """Remove one mention of this name from the pool, and return its tag."""
    for place, (text, _) in enumerate(pool):
        if name_pattern(name).fullmatch(text):
            return pool.pop(place)[1]
    return None


def _is_recognised(name: str, tag: str | None, entities: list[Entity]) -> bool:
    """Whether a tag of this type could be filled with this name."""
    candidates = [*entities, *with_full_names(entities)]
    return any(one.tag == tag and name_pattern(name).fullmatch(one.text) for one in candidates)


def _causes_of_sample(
    corpus: Corpus,
    index: int,
    caption: Caption,
    wanted: Sequence[Mention],
    written: Sequence[Mention],
    read: str | None,
    protocol: str,
) -> list[TextFields]:
    article = corpus.spelt(index, "article")
    right = _recalled(wanted, written, protocol)
    slots = _slots(caption, written)
    # Templates follow the corpus's annotation of the reference, which may differ from the scorer's.
    annotated = [(entity.text, entity.tag) for entity in corpus.entities(index, "caption")]
    in_caption = [(entity["text"], entity["tag"]) for entity in caption.entities]

    def cause_of(name: str, is_right: bool) -> str:
        tag = _take(name, annotated)
        was_written = _take(name, in_caption)  # if it is not right, the scorer did not see it
        in_article = name_pattern(name).search(article)
        is_read = in_article if read is None else name_pattern(name).search(read)
        if not is_right:
            if not in_article and not is_read:  # what is read may include the headline
                return "not_in_article"
            entities = corpus.entities(index, "article" if in_article else "headline")
            if was_written or not _is_recognised(name, tag, entities):
                return "recogniser"
            if not is_read:
                return "not_read"
            if slots[tag or ""] <= 0:
                return "no_slot"
        slots[tag or ""] -= 1
        return "right" if is_right else "another_name"

    # A slot holds one name, so the right names take theirs first.
    order = sorted(range(len(wanted)), key=lambda j: not right[j])
    causes = {j: cause_of(wanted[j][0], right[j]) for j in order}
    return [{"text": name, "tag": tag, "cause": causes[j]} for j, (name, tag) in enumerate(wanted)]


def find_causes(
    corpus: Corpus,
    indices: Indices,
    captions: list[Caption],
    spacy: str,
    reads: Sequence[str] | None = None,
    protocol: str = "ours",
) -> tuple[list[list[TextFields]], Fields]:
    """For each sample, its reference's entities with their causes; and the totals.
    `reads` has the text that the model reads of each sample, if that is not the whole article."""
    references = [caption.reference for caption in captions]
    if references != corpus.captions(indices):
        raise UserError("Templates have no names to explain. Drop --errors or --insertion none.")
    mentions = metrics.mentions_of(references, [caption.caption for caption in captions], spacy)
    if mentions is None:
        raise UserError(f"--errors needs spaCy's {spacy}. Install it, or drop --errors.")
    causes = []
    lacking = []  # for each written name, whether its reference lacks it
    for n, (wanted, written) in enumerate(zip(*mentions, strict=True)):
        read = None if reads is None else reads[n]
        sample = corpus, indices[n], captions[n]
        causes.append(_causes_of_sample(*sample, wanted, written, read, protocol))
        lacking += [name not in dict(wanted) for name, _ in written]
    counts = Counter(entity["cause"] for sample in causes for entity in sample)
    return causes, {
        "entity_errors": {cause: counts[cause] for cause in CAUSES},
        "ne_not_in_reference": 100 * sum(lacking) / max(1, len(lacking)),
    }


def format_causes(scores: Fields) -> str:
    counts = scores["entity_errors"]
    total = sum(counts.values())
    lines = [f"What became of the {total:,} entities of the references"]
    for cause, count in counts.items():
        lines.append(f"  {CAUSES[cause]:<38}{count:>8,}{count / max(1, total):>8.1%}")
    lines.append(f"Written names that the reference lacks: {scores['ne_not_in_reference']:.1f}%")
    return "\n".join([*lines, "docs/metrics.md says what to try for each cause."])
