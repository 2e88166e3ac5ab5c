"""Sub-commands for the full command lines."""

import argparse

from metrics import Parser, keep_old_names


def add_command(
    commands: "argparse._SubParsersAction[Parser]", name: str, purpose: str, example: str
) -> Parser:
    epilog = f"example:\n  %(prog)s {example}"
    return commands.add_parser(name, help=purpose, description=purpose, epilog=epilog)


keep_old_names(__name__)
