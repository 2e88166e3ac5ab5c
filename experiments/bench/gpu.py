"""All that a GPU has to show, the most useful first: speed, peak memory, and the tests.

Each step's output goes to a file in OUT as it comes, and one that fails does not stop the rest.
It needs neither spaCy nor a download. Given DATA, a prepared folder with any features cached, it
then trains both `paper` presets.

    python -m experiments.gpu OUT
    python -m experiments.gpu DATA OUT --epochs 10
"""

import subprocess
import sys
from pathlib import Path

from metrics import Argv, Parser, UserError, run_command, say

_BENCH = "experiments.bench --device cuda --json --steps 30 --only goodnews visualnews"
_STEPS = {
    "bench": _BENCH,
    "tests": "pytest -v experiments/tests/test_gpu.py",
    "bench-graphs": f"{_BENCH} --graphs",
    "bench-live": f"{_BENCH} --features live",
}


def main(argv: Argv = None) -> None:
    parser = Parser(prog="python -m experiments.gpu", description=__doc__)
    parser.add_path("data", "DATA", nargs="?")
    parser.add_path("out", "OUT")
    parser.add_argument("--epochs", type=int, default=30, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    out = args.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    steps = {name: command.split() for name, command in _STEPS.items()}
    for model in ("goodnews", "visualnews") if args.data else ():
        train = f"{model} train --device cuda --features cached --epochs {args.epochs} --data"
        steps[model] = [*train.split(), args.data.resolve(), "--out", out / model]
    failed = []
    for name, arguments in steps.items():
        say(f"Running {name}")
        with open(out / f"{name}.txt", "ab") as log:
            command = [sys.executable, "-um", *arguments]
            if subprocess.call(command, cwd=Path(__file__).parents[2], stdout=log, stderr=log):
                failed.append(name)
    if failed:
        raise UserError(f"These failed: {', '.join(failed)}. Their output is in {out}.")


if __name__ == "__main__":
    run_command(main)
