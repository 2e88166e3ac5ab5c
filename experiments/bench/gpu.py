"""All that a GPU has to show, in one command: test, time, then train both `paper` presets.

Each step's output is kept in OUT, and one that fails does not stop the rest. It needs neither
spaCy nor a download, if DATA is a prepared folder with any features cached.

    python -m experiments.gpu DATA OUT --epochs 10
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from metrics import Parser, UserError, run_command, say

_ROOT = Path(__file__).resolve().parents[2]


def _steps(data: Path, out: Path, epochs: int) -> dict[str, list[object]]:
    bench: list[object] = ["experiments.bench", "--device", "cuda", "--json"]
    bench += ["--only", "goodnews", "visualnews"]
    train = ["train", "--data", data, "--preset", "paper", "--device", "cuda", "--epochs", epochs]
    return {
        "tests": ["pytest", "experiments/tests/test_gpu.py"],
        "bench": bench,
        "bench-graphs": [*bench, "--graphs"],
        "bench-live": [*bench, "--graphs", "--features", "live", "--steps", 30],
        "goodnews": ["goodnews", *train, "--out", out / "goodnews"],
        "visualnews": ["visualnews", *train, "--out", out / "visualnews"],
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m experiments.gpu", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--epochs", type=int, default=30, help="(default: %(default)s)")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, arguments in _steps(args.data.resolve(), args.out.resolve(), args.epochs).items():
        say(f"Running {name}")
        with open(args.out / f"{name}.txt", "wb") as log:
            command = [sys.executable, "-m", *map(str, arguments)]
            if subprocess.run(command, cwd=_ROOT, stdout=log, stderr=log).returncode:
                failed.append(name)
    if failed:
        raise UserError(f"These failed: {', '.join(failed)}. Their output is in {args.out}.")


if __name__ == "__main__":
    run_command(main)
