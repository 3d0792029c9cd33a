"""One suite for both devices. Without a GPU its GPU half is skipped, and counted."""

import gc
import importlib.util
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import nn
import pycudnn
from compiling import every_rule, hostile  # noqa: F401  (fixtures)
from nn.compiler.target import Target
from nn.serialization import classes
from pycudnn.runtime.compiler import cache_directory

HAS_GPU = pycudnn.device_count() > 0
HAS_TOOLKIT = bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.core"))


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="compile every kernel for every architecture")


def pytest_configure(config):
    """Each process keeps its algorithms in a folder of its own. Compiled kernels stay shared."""
    gc.set_threshold(20_000)  # at Python's 700, looking for cycles takes a tenth of the suite's time
    kernels = (cache_directory() / "kernels").resolve()
    kernels.mkdir(parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(prefix="pycudnn-")
    Path(folder.name, "kernels").symlink_to(kernels)
    os.environ["PYCUDNN_CACHE_DIR"] = folder.name
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(pycudnn.cache.clear)  # so that nothing is left to write at exit
    pycudnn.config.tuning_budget = None  # or a test's engines would depend on how long the tests before it took


def pytest_ignore_collect(collection_path, config):
    """`-m alone` and `-m toolkit` choose a few tests, so they leave unread the files that do not name their mark."""
    mark = config.getoption("markexpr")
    if mark in ("alone", "toolkit") and collection_path.match("test_*.py"):
        return f"mark.{mark}" not in collection_path.read_text(encoding="utf-8") or None
    return None


def pytest_collection_finish():
    """The tests and the packages that they import stay to the end, so no search for cycles need go through them."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("toolkit") and not HAS_TOOLKIT:
            item.add_marker(pytest.mark.skip(reason="needs the cu12 or cu13 extra"))
        if item.get_closest_marker("alone") and int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) > 1:
            item.add_marker(pytest.mark.skip(reason="needs the GPU to itself: run pytest -m alone"))


class Device:
    def __init__(self, gpu):
        self.gpu = gpu

    def put(self, values, dtype=None):
        """A copy on this device of an array, or of each one in a list."""
        if isinstance(values, list):
            return [self.put(item, dtype) for item in values]
        return pycudnn.asarray(values, dtype) if self.gpu else np.array(values, dtype)

    def move(self, module, dtype=None):
        if dtype is not None:
            getattr(module, {"float64": "double", "float32": "float", "float16": "half"}.get(dtype, dtype))()
        return module.cuda() if self.gpu else module


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return Device(request.param == "gpu")


@pytest.fixture
def gpu():
    return Device(True)


@pytest.fixture
def place(device):
    """PyTorch's name for the device."""
    return "cuda" if device.gpu else "cpu"


@pytest.fixture
def like_a_gpu(monkeypatch):
    """The compiler takes the GPU's layouts and passes, in NumPy."""
    monkeypatch.setattr(Target, "of", lambda device: Target(None, True, 90))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cache():
    """The algorithm cache, empty before the test and after it."""
    pycudnn.cache.clear()
    if HAS_GPU:
        pycudnn.trim_memory()
    yield pycudnn.cache
    pycudnn.cache.clear()


@pytest.fixture(autouse=True)
def no_algorithms_on_disk():
    for file in cache_directory().glob("algorithms-*"):
        file.unlink()


@pytest.fixture(autouse=True)
def seeded():
    nn.manualSeed(0)
    yield
    pycudnn.synchronize()  # a kernel's report of a bad index fails the test that caused it


@pytest.fixture
def untimed():
    with pycudnn.configure(benchmark=False):
        yield


@pytest.fixture
def nothing_registered(monkeypatch):
    monkeypatch.setattr(classes, "_registered", {})
    monkeypatch.setattr(classes, "_registered_names", {})
