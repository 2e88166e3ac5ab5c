"""Our rules for the names that go into a caption: `--tidy-names` and `--close-holes`."""

import re
from collections.abc import Sequence

import metrics
from data import Entity, Filled, Tag
from support.base.aliases import TextFields

_POSSESSIVE = "’s", "'s"
_ARTICLES = frozenset("a A an An the The".split())
_LEADS_TO_A_NAME = _ARTICLES | frozenset(
    """, : … & $ £ € - about after against aged alongside and as at before between by during
    for from in into near of on or outside over says since to under until with writes""".split()
)
_FOLLOWS_A_PHRASE = metrics.FUNCTION_WORDS | _LEADS_TO_A_NAME | set(".;!?()’”")
_LIKE_ADJECTIVES = "CARDINAL_", "ORDINAL_", "NORP_"  # as in "Ann and CARDINAL_ friends"


def _without_possessive(name: str) -> str:
    """spaCy often counts an ’s as part of a name."""
    return re.sub(r"(?<=\w)['’]s?$", "", name)


def with_full_names(mentions: Sequence[Entity]) -> list[Entity]:
    """An article says "Ann Lee" once and then "Lee", where a caption wants the full name. A mention
    is changed only if there is no doubt who it is, and its tag never changes.

    >>> names = "Ann Lee’s", "Lee", "Bo Li", "Al Li", "Li"
    >>> [entity.text for entity in with_full_names([Entity(name, "PERSON", 0) for name in names])]
    ['Ann Lee', 'Ann Lee', 'Bo Li', 'Al Li', 'Li']
    """
    # Differs from the paper: both papers insert a mention as it stands, as --no-tidy-names does.
    people = {entity.text for entity in mentions if entity.tag == "PERSON"}
    others = {entity.text for entity in mentions if entity.tag != "PERSON"}
    places = {entity.text for entity in mentions if entity.tag == "GPE"}
    bearers: dict[str, set[str]] = {}  # for each word, the longer names that may be meant by it
    for entity in mentions:
        name = _without_possessive(entity.text)
        words = name.split() if " " in name else []
        for word in words if entity.tag == "PERSON" else words[-1:]:  # the tag may be a mistake
            bearers.setdefault(word, set()).add(name)

    def is_certain(surname: str) -> bool:
        return surname in people and surname not in places and len(bearers.get(surname, ())) == 1

    introduced: TextFields = {}  # for each surname so far, its full name
    result = []
    for entity in mentions:
        if entity.tag == "PERSON":
            name = entity.text
            if name not in others:  # McDonald’s, if it is also a company here, keeps its ’s
                name = _without_possessive(name)
            if " " in name:
                introduced[name.split()[-1]] = name
            elif is_certain(name) and not entity.titled:  # "Mrs Lee" may be another of the family
                name = introduced.get(name, name)
            entity = entity._replace(text=name)
        result.append(entity)
    return result


def with_fillable_opening(template: Sequence[str], mentions: Sequence[Entity]) -> list[str]:
    """A caption that loses its first word is no sentence. So if the article cannot fill an opening
    tag, ask for the type of its first person, organisation or place."""
    tags = [f"{entity.tag}_" for entity in mentions]
    others = [tag for tag in tags if tag in ("PERSON_", "ORG_", "GPE_")]
    if template and isinstance(template[0], Tag) and template[0] not in tags and others:
        return [Tag(others[0]), *template[1:]]
    return list(template)


def without_repeats(filled: Filled) -> Filled:
    """Two tags can be filled with the same name, so drop a name that was inserted before. Also drop
    an "a" or "the" in front of a name that has its own "the".

    >>> un = Entity("the UN", "ORG", 0)
    >>> without_repeats(["The", un, "and", un]) == ["", un, "and", ""]
    True
    """
    kept: Filled = []
    names = set()
    for word in filled:
        if isinstance(word, Entity):
            if word.text in names:
                word = ""
            else:
                names.add(word.text)
                if word.text.lower().startswith("the ") and kept and kept[-1] in _ARTICLES:
                    kept[-1] = ""
        kept.append(word)
    return kept


def close_holes(template: Sequence[str], filled: Filled) -> Filled:
    """Where a tag was not filled, also drop the words that only served to bring that name in.

    >>> template = ["Ann", "shakes", "hands", "with", Tag("PERSON_"), "in", "Oslo"]
    >>> close_holes(template, ["Ann", "shakes", "hands", "with", "", "in", "Oslo"])
    ['Ann', 'shakes', 'hands', '', '', 'in', 'Oslo']
    """
    # Differs from the paper: neither says what becomes of a tag that the article cannot fill.
    words = [*filled, ".", "."]  # so that every word has two after it
    for i, tag in enumerate(template[: len(filled)]):
        if words[i] or not isinstance(tag, Tag):
            continue
        before = [j for j in range(i) if words[j]]  # the places of the words that are left
        previous = [words[j] for j in before[-3:]]
        following, second = words[i + 1 : i + 3]
        in_a_list = isinstance(second, Entity) and second.tag == tag.name
        if following in _POSSESSIVE:  # in ORG_’s hall -> in the hall
            words[i + 1] = "" if not previous or previous[-1] in _ARTICLES else "the"
        elif following == "-":  # a CARDINAL_-time winner -> a winner
            words[i + 1 : i + 3] = "", ""
        elif following in (",", "and") and (in_a_list or not before):  # in GPE_, Peru -> in Peru
            words[i + 1] = ""
        elif previous and previous[-1] in _POSSESSIVE:  # Leeds’s PERSON_ wins -> Leeds wins
            words[before[-1]] = ""
        elif previous[::2] == [",", "and"] and isinstance(previous[1], Entity):
            # The last three words are a comma, a name and "and": Ann, Bo and PERSON_ -> Ann and Bo
            words[before[-3]] = "and"
            words[before[-1]] = ""
        elif not following or following in _FOLLOWS_A_PHRASE:  # Ann in the ORG_. -> Ann.
            while before and words[before[-1]] in _LEADS_TO_A_NAME:
                words[before.pop()] = ""
        elif previous and previous[-1] in ("and", "&") and tag not in _LIKE_ADJECTIVES:
            words[before[-1]] = ""  # Ann and PERSON_ watch -> Ann watch
    return words[: len(filled)]
