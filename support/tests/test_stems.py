"""METEOR's stemmer."""

from support.base.stems import stem
from support.tests.helpers import in_scratch_folder  # noqa: F401


def test_stems_follow_the_snowball_rules():
    words = "caresses ties cries gas gaps agreed hopping hoped happy national conspiracy skies fall"
    stems = "caress tie cri gas gap agre hop hope happi nation conspiraci sky fall"
    assert [stem(word) for word in words.split()] == stems.split()
