"""The demo corpus: generated, in the GoodNews layout.

An article reports three or four events. The picture shows the activity of one, and nothing else
tells which event the caption is about. The papers' ideas show here by construction, so scores on
it illustrate them and are no evidence for them.
"""

import os
import random
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

from support.base.digests import code_digest
from support.base.files import cache_folder, is_taken, locked_unless, publish, write_json
from support.base.messages import UserError, progress
from support.reading.preparation import Preparation

DEMO_SIZE = 2500  # articles
PICTURE = 96  # pixels a side
DEMO = Preparation(resnet="resnet18", image_size=PICTURE)
SIGN_OFF = "Send your news to the"  # it begins every article's last sentence

_FIRST = "Alice Brian Carla Daniel Helen Julia Kevin Laura Martin Robert".split()
_LAST = "Adler Baker Dawson Fischer Garcia Hughes Keller Novak Turner Walsh".split()
_SYLLABLES = "bar dor fen gal hol kas lin mor nev pel ros tam vik wen zor".split()
_PLACES = "Berlin Boston Cairo Chicago Dublin Madrid Nairobi Oslo Rome Tokyo".split()
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_ROLES = "actor banker dentist farmer lawyer nurse".split()
_CAUSES = ["stray dogs", "flood victims", "cancer research", "school libraries"]
_CAUSES += ["army veterans", "church repairs", "solar power", "homeless shelters"]
_ACTIVITIES = {  # two wordings for articles, then the caption's
    "boat": ("sailed a racing boat", "crewed a wooden boat", "sailing a boat"),
    "bicycle": ("rode a tandem bicycle", "pedalled a folding bicycle", "riding a bicycle"),
    "piano": ("played jazz piano", "performed on the piano", "playing the piano"),
    "chess": ("played blitz chess", "won at chess", "playing chess"),
    "tree": ("planted an oak tree", "dug in a cherry tree", "planting a tree"),
    "cake": ("baked a chocolate cake", "iced a sponge cake", "baking a cake"),
    "balloon": ("flew a helium balloon", "piloted a giant balloon", "flying a balloon"),
    "mountain": ("climbed a snowy mountain", "scaled a rocky mountain", "climbing a mountain"),
}
_REPORTS = (
    "The {role} {who} {did} for {cause} in {where} on {when}.",
    "Local {role} {who} {did} supporting {cause} in {where} on {when}.",
    "Retired {role} {who} {did} for {cause} on {when} in {where}.",
    "The {role} {who} {did} to fund {cause} in {where} on {when}.",
)
_FILLERS = (
    "Organisers said the mood was cheerful.",
    "Volunteers handed out tea and sandwiches.",
    "The weather stayed dry.",
    "Donations are still being counted.",
    "More events are planned.",
    "Several roads were closed to traffic.",
    "Crowds were larger than expected.",
    "Local shops gave prizes.",
)
_OUTLETS = {  # invented, each with a caption style of its own
    "harbour-herald": "{doing} for {cause}: the {role} {who} in {where} on {when}.",
    "valley-courier": "{doing} to aid {cause}, {role} {who} is seen in {where} on {when}.",
    "evening-lantern": "{doing} helped {cause}, said the {role} {who} on {when} in {where}.",
}


class _Event(NamedTuple):
    activity: str
    who: str
    where: str
    when: str
    cause: str
    role: str


def _people(rng: random.Random, split: str, count: int) -> list[str]:
    """Each split has its own pairs of first and last name. One surname in twelve is invented."""
    people: list[str] = []
    for first in rng.sample(range(len(_FIRST)), count):
        shift = {"val": 0, "test": 1}.get(split, rng.randrange(2, 10))
        last = _LAST[(first + shift) % 10]
        if rng.random() < 1 / 12:
            ending = {"train": "son", "val": "sen", "test": "ski"}[split]
            last = "".join(rng.sample(_SYLLABLES, 2)).capitalize() + ending
        people.append(f"{_FIRST[first]} {last}")
    return people


def _draw(activity: str, rng: random.Random) -> Image.Image:
    """The activity's emblem, drawn on a 100 × 100 canvas and set anywhere on a plain ground."""
    emblem = Image.new("RGBA", (100, 100))
    pen = ImageDraw.Draw(emblem)
    colour = rng.choice(["crimson", "darkorange", "purple", "royalblue", "teal"])
    if activity == "boat":
        pen.rectangle((0, 82, 99, 99), "steelblue")
        pen.polygon([(10, 70), (90, 70), (75, 88), (25, 88)], "saddlebrown")
        pen.polygon([(52, 2), (52, 66), (88, 66)], "white", "black")
        pen.polygon([(47, 12), (47, 66), (18, 66)], colour)
    elif activity == "bicycle":
        for x in (0, 58):
            pen.ellipse((x, 45, x + 41, 86), outline="black", width=4)
        pen.line([(20, 66), (36, 36), (70, 36), (48, 66), (20, 66), (48, 66), (33, 27)], colour, 4)
        pen.line([(79, 66), (66, 22), (78, 20)], colour, 4)
        pen.line([(25, 26), (42, 26)], "black", 5)
    elif activity == "piano":
        pen.rectangle((0, 14, 99, 84), "black")
        for key in range(8):
            pen.rectangle((3 + 12 * key, 36, 12 + 12 * key, 80), "white")
        for key in (1, 2, 4, 5, 6):
            pen.rectangle((12 * key - 2, 36, 12 * key + 5, 62), "black")
    elif activity == "chess":
        for square in range(36):
            x, y = 2 + square % 6 * 16, 2 + square // 6 * 16
            pen.rectangle((x, y, x + 16, y + 16), ("wheat", "black")[(square + square // 6) % 2])
    elif activity == "tree":
        pen.rectangle((43, 50, 57, 99), "saddlebrown")
        for x, y in ((28, 0), (8, 22), (48, 22), (28, 26)):
            pen.ellipse((x, y, x + 44, y + 42), "forestgreen", "darkgreen")
    elif activity == "cake":
        pen.rectangle((8, 66, 92, 94), "chocolate", "white", 3)
        pen.rectangle((22, 40, 78, 66), "pink", "white", 3)
        for x in (32, 48, 64):
            pen.rectangle((x, 20, x + 4, 40), colour)
            pen.ellipse((x - 2, 8, x + 6, 20), "gold")
    elif activity == "balloon":
        pen.line([(26, 54), (43, 86), (57, 86), (74, 54)], "black", 2)
        pen.ellipse((16, 0, 84, 68), colour)
        pen.ellipse((37, 0, 63, 68), "gold")
        pen.rectangle((41, 84, 59, 99), "saddlebrown")
    else:
        pen.polygon([(40, 96), (74, 36), (99, 96)], "slategray")
        pen.polygon([(0, 96), (42, 4), (84, 96)], "dimgray")
        pen.polygon([(42, 4), (28, 35), (37, 29), (44, 39), (49, 29), (56, 35)], "white")
    side = rng.randint(48, 70)
    emblem = emblem.resize((side, side), Image.Resampling.BICUBIC).rotate(rng.uniform(-8, 8))
    red, green, blue = (rng.randint(170, 235) for _ in range(3))
    picture = Image.new("RGB", (PICTURE, PICTURE), (red, green, blue))
    x, y = (rng.randint(6, PICTURE - 6 - side) for _ in range(2))
    picture.paste(emblem, (x, y), emblem)
    return picture


def _story(rng: random.Random, split: str) -> tuple[dict[str, Any], str]:
    """An article with its caption, and the activity to draw."""
    count = rng.choice((3, 4))
    columns = [rng.sample(choices, count) for choices in (_PLACES, _DAYS, _CAUSES, _ROLES)]
    activities = rng.sample(list(_ACTIVITIES), count)
    people = _people(rng, split, count)
    events = [_Event(*row) for row in zip(activities, people, *columns, strict=True)]
    sentences = rng.sample(_FILLERS, rng.randint(1, 2))
    for event in events:
        did = rng.choice(_ACTIVITIES[event.activity][:2])
        sentences.append(rng.choice(_REPORTS).format(did=did, **event._asdict()))
    rng.shuffle(sentences)
    shown = rng.choice(events)
    outlet = rng.choice(list(_OUTLETS))
    caption = _OUTLETS[outlet].format(
        doing=_ACTIVITIES[shown.activity][2].capitalize(), **shown._asdict()
    )
    sign_off = f"{SIGN_OFF} {outlet.split('-')[1]} desk."  # tells the style apart
    return {
        "article": " ".join([*sentences, sign_off]),
        "headline": {"main": rng.choice(("A busy week for charity", "Good causes draw crowds"))},
        "images": {"0": caption},
        "source": outlet,
        "synthetic": True,
    }, shown.activity


def write_demo(out: Path, size: int = DEMO_SIZE, seed: int = 0) -> None:
    """Write `size` articles, each with a picture: a tenth for test, a tenth for validation."""
    if size < 3:
        raise UserError(f"--size is {size}. Give 3 or more, so that each split has an article.")
    if is_taken(out := out.resolve()):
        raise UserError(f"{out} exists and is not empty. Choose another folder.")
    folder = out.with_name(f".{out.name}.{os.getpid()}.tmp")
    rng = random.Random(seed)
    articles, splits = {}, {}
    try:
        (folder / "images").mkdir(parents=True)
        for number in progress(range(size), "Generating the demo"):
            name = f"story{number:05d}"
            split = {1: "val", 2: "test"}.get(number % 10, "train")
            articles[name], activity = _story(rng, split)
            splits[f"{name}_0"] = split
            _draw(activity, rng).save(folder / "images" / f"{name}_0.jpg", quality=90)
        write_json(folder / "captioning_dataset.json", articles)
        write_json(folder / "img_splits.json", splits)
        publish(folder, out, last="captioning_dataset.json")
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def demo_source() -> Path:
    """The demo corpus in the cache, generated on first use."""
    folder = cache_folder("data") / f"demo-source-{code_digest(Path(__file__))}"
    with locked_unless(folder.exists, folder) as is_missing:
        if is_missing:
            write_demo(folder)
    return folder
