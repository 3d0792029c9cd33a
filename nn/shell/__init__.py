"""`python -m nn`: inspect, convert and run saved files."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import pycudnn
from nn.serialization import load, save
from nn.serialization.errors import shown
from nn.shell import inspection, running


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nn", description="Work with native files and Torch7's .t7 files.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspection.add_arguments(commands.add_parser("inspect", help="show the tree, shapes and unknown classes"))
    convert = commands.add_parser("convert", help="write a file's contents in the other format")
    convert.add_argument("source", metavar="IN")
    convert.add_argument(
        "target", metavar="OUT", help="Torch7's format if it ends in .t7, and otherwise the native one"
    )
    convert.set_defaults(run=lambda options: save(options.target, load(options.source)))
    running.add_arguments(commands.add_parser("run", help="run a model on .npy files or pictures"))
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's text may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {shown(message, 2000)}", file=sys.stderr)
            options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `python -m nn inspect FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (pycudnn.Error, ValueError, TypeError, OSError, MemoryError, ImportError, NotImplementedError) as error:
        parser.exit(1, f"error: {shown(error, 2000)}\n")
