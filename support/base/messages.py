"""What a command tells its user: progress, and a mistake in one line."""

import importlib.metadata
import importlib.util
import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from tqdm import tqdm


class UserError(Exception):
    """A problem the user can fix. The message gives the file, the cause and the cure."""


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: object) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    return re.sub("[\0-\x1f\x7f-\x9f\u2028\u2029]", lambda mark: ascii(mark[0])[1:-1], str(text))


def quoted(argument: object) -> str:
    """For a hint that the user may paste into a shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join([str(argument)])


def say(message: str) -> None:
    """Print a line of progress, once however many processes torchrun started."""
    if _is_first_process():
        tqdm.write("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


say_once = cache(say)


def progress(items: Iterable[Any] | None, label: str, **options: Any) -> "tqdm[Any]":
    """A bar with the time left. Short work shows none, and a log file gets few updates."""
    interval = 0.2 if sys.stderr.isatty() else 30
    quiet = not _is_first_process()
    return tqdm(items, label, leave=False, delay=1, mininterval=interval, disable=quiet, **options)


def run_command(command: Callable[[], object]) -> None:
    """Run a command. A failure that the user can fix gives one line, not a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a Windows pipe cannot encode every name
            stream.reconfigure(errors="backslashreplace")
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        print("error:", printable(" ".join(str(error).splitlines())), file=sys.stderr)
        raise SystemExit(2) from None
    except (RuntimeError, MemoryError) as error:  # PyTorch's is a RuntimeError, on any device
        if not re.search("MemoryError|out of memory|DefaultCPUAllocator", repr(error)):
            raise
        print(
            "error: out of memory. Free some, and run the same command to resume. "
            "In training, a lower --batch-size or --beam needs less, and starts a new run.",
            file=sys.stderr,
        )
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("\nStopped. Run the same command to resume.", file=sys.stderr)
        raise SystemExit(130) from None


def extra(module: str, packages: str, purpose: str) -> Any:
    """Import an optional package, or name it in one line."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(f"{purpose} needs an extra. Run `pip install {packages}`.") from None
