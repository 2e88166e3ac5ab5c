"""How often a model writes a surname of the demo that no training sample has.

python visualnews.py eval --predictions mine.jsonl
python -m experiments.surnames mine.jsonl
"""

import re

from support.base.aliases import Argv
from support.base.flags import Parser
from support.base.messages import UserError, run_command
from support.reading.predictions import read_predictions

_UNKNOWN = r"\b[A-Z][a-z]{5}(?:sen|ski)\b"  # how the demo's val and test invent theirs


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.surnames", description=__doc__)
    parser.add_path("file", "FILE", "from `eval --predictions`, on the demo")
    path = parser.parse_args(argv).file
    right = [
        name in re.findall(r"\w+", generation)
        for references, generation in read_predictions(path).values()
        for name in re.findall(_UNKNOWN, references[0])
    ]
    if not right:
        raise UserError(f"{path} has no unknown surname. Give the demo's val or test captions.")
    print(f"demo (synthetic): {sum(right)} of {len(right)} unknown surnames")


if __name__ == "__main__":
    run_command(main)
