"""Make closest.pt, the weights that `closest` uses when there is no run.

The match and the photo's weights come from the training split of a corpus with photos. The weights
that concern text alone, and the caption's length, come from the validation split of one of news,
as news puts the story first and has shorter captions. The shipped file is from 3,281 figures of
OpenStax textbooks (Rice University, CC BY 4.0) and 1,000 Guardian captions.

    python -m experiments.closest.ship PHOTOS NEWS experiments/closest/closest.pt
"""

from dataclasses import replace

import numpy as np

import data
import training
from experiments import closest
from experiments.closest.candidates import Clues
from experiments.closest.salience import WordClues
from support.base.aliases import Argv, Fields
from support.base.files import check_ours
from support.base.flags import Parser
from support.base.messages import run_command
from support.reading.stored import is_prepared
from support.runs.checkpoints import as_checkpoint, save_checkpoint

_ENCODER = {"resnet": "resnet18", "image_size": 160}


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.closest.ship", description=__doc__)
    for name in ("photos", "news", "out"):
        parser.add_path(name, name.upper())
    args = parser.parse_args(argv)
    check_ours(args.out, "OUT", b"(?s)^PK.*word_weights")
    encoder: Fields = {} if is_prepared(args.photos) else _ENCODER
    photos = data.prepare(args.photos, **encoder)
    news = data.prepare(args.news, resnet="")
    on_photos = closest.build(closest.Config(), photos)
    closest.learn(on_photos, photos, photos.split("train"))

    length = float(np.median(news.lengths("caption")[news.split("val")]))
    model = closest.Closest(on_photos.config, on_photos.fitted._replace(length=length))
    samples = np.tile(news.samples[news.split("val")], 2)
    samples["headline"][len(samples) // 2 :] = 0  # each again, as many users give no headline
    without_photos = replace(news, samples=samples, parts=news.parts | {"resnet": ""})
    closest.learn(model, without_photos, np.arange(len(samples)))
    # Not photo_length: which photos have long captions is one publisher's habit.
    shared = "photo", "photo_word", "photo_nearby", "photo_person"
    photo = [Clues._fields.index(clue) for clue in shared]
    model.weights.data[photo] = on_photos.weights.data[photo]  # both are log-odds, so they add up
    by_word = [WordClues._fields.index(clue) for clue in ("photo", "photo_person")]
    model.word_weights.data[by_word] = on_photos.word_weights.data[by_word]
    training.made_from(model, replace(photos, folder=None))  # a local path would not travel
    checkpoint = as_checkpoint("closest", model, closest.Decoding())
    save_checkpoint(args.out, checkpoint)
    for clue, weight in zip(Clues._fields, model.weights.tolist(), strict=True):
        print(f"{clue:<15}{weight:6.2f}")


if __name__ == "__main__":
    run_command(main)
