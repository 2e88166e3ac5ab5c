"""Our rules for names."""

import pytest

from data import Entity
from support.decoding.names import with_full_names
from support.tests.helpers import in_scratch_folder  # noqa: F401


def full_names(mentions):
    """From and to a list such as "Ann Lee, Oslo/GPE", in which a name with no tag is a PERSON."""
    pairs = [mention.partition("/")[::2] for mention in mentions.split(", ")]
    entities = with_full_names([Entity(text, tag or "PERSON", 0) for text, tag in pairs])
    return ", ".join(f"{e.text}/{e.tag}".removesuffix("/PERSON") for e in entities)


@pytest.mark.parametrize(
    "mentions",
    [
        "Paris Hilton, Paris/GPE, Paris",
        "Michael Jordan, Jordan/GPE, Jordan",
        "Harrison Ford, Ford/ORG",
        "Ann Jones, Jones, Bo Jones",
        "Ann Jones, Jones, Bo Jones’s/ORG",
        "Ann Lee, Lee, Lee Marvin",
        "Lee, Ann Lee",
        "Trader Joe’s, Trader Joe’s/ORG, Joe Lind, Joe",
    ],
)
def test_a_name_stays_itself_where_there_is_doubt(mentions):
    assert full_names(mentions) == mentions


def test_a_surname_becomes_the_only_name_that_has_it():
    assert full_names("Ann Lee’s, Lee, Lee County/GPE") == "Ann Lee, Ann Lee, Lee County/GPE"
    found = full_names("Ann McDonald, McDonald, McDonald’s, McDonald’s/ORG")
    assert found == "Ann McDonald, Ann McDonald, McDonald’s, McDonald’s/ORG"


def test_a_person_loses_a_possessive_although_the_article_never_has_the_bare_name():
    found = full_names("Ida Kerr's, Bo Rees’, Jay-Z’s, Al O’Dea, Lloyd’s/ORG")
    assert found == "Ida Kerr, Bo Rees, Jay-Z, Al O’Dea, Lloyd’s/ORG"
