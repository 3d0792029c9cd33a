"""The `pycudnn` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from pycudnn import cache_cli, cublaslt
from pycudnn.cudnn import library as cudnn
from pycudnn.errors import Error
from pycudnn.runtime.compiler import cache_directory
from pycudnn.runtime.device import device
from pycudnn.runtime.driver import cu, driver_version
from pycudnn.runtime.libraries import bindings_version, library_path, package


def _devices() -> str:
    cards = [device(index) for index in range(cu.cuDeviceGetCount())]
    return "; ".join(
        f"{card.index}: {card.name}, sm_{card.architecture}, {card.total_memory / 2**30:.0f} GiB" for card in cards
    )


def _nvrtc() -> str:
    path = library_path("nvrtc")
    _, major, minor = package("cuda.bindings.nvrtc").nvrtcVersion()
    return f"{major}.{minor}, {path}"


_PARTS: dict[str, Callable[[], str]] = {
    "driver": lambda: "supports CUDA {}.{}".format(*driver_version()),
    "device": _devices,
    "cuda-python": lambda: f"bindings {bindings_version()}, core {package('cuda.core').__version__}",
    "cuDNN": lambda: f"{cudnn.version()}, {library_path('cudnn')}",
    "cuBLASLt": lambda: f"{cublaslt.version()}, {library_path('cublasLt')}",
    "NVRTC": _nvrtc,
    "cache": lambda: str(cache_directory()),
}


def info() -> None:
    """Print what was found, and for what was not, how to get it."""
    problems = []
    for name, describe in _PARTS.items():
        try:
            print(f"{name:<12}{describe()}")
        except Error as error:
            print(f"{name:<12}missing")
            problems.append(f"- {error}")
    print("\nThe GPU cannot be used:" if problems else "\nThe GPU is ready.", *dict.fromkeys(problems), sep="\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="pycudnn", description="The GPU under pycudnn-nn.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show the device, driver and libraries").set_defaults(run=lambda _: info())
    cache_cli.add_commands(commands.add_parser("cache", help="inspect and manage the algorithm cache"))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except BrokenPipeError:  # as in `pycudnn cache list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, ValueError, OSError) as error:
        parser.exit(1, f"pycudnn: {error}\n")
