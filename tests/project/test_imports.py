"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from functools import cache

import pytest

from helpers import ROOT

#: From the bottom up. A part imports only from itself and from earlier rows. A longer name takes precedence.
LEVELS = {
    "pycudnn": [
        "atomic dtypes errors layout settings version",
        "recurrence runtime window",
        "array cublaslt cudnn",
        "codegen tuning",
        "ops",
        "nccl tensor",
        "__init__ cache_cli info",
        "cli",
        "__main__",
    ],
    "nn": [
        "reference",
        "core",
        "jacobian tables",
        "layers optim",
        "containers criteria recurrent replay",
        "graph ir legacy",
        "compiler cudnn export",
        "serialization",
        "distributed onnx pytorch",
        "shell",
        "__init__ __main__",
    ],
}
#: A file names its classes as `nn` exports them, so this one looks at the package once that has been imported.
UPWARD = {("nn.serialization.classes", "nn.__init__")}
#: Where each package outside the standard library may be imported. NVIDIA's are loaded by name, at first use.
OUTSIDE = {
    "numpy": ("nn.", "pycudnn."),
    "ml_dtypes": ("pycudnn.dtypes.",),
    "rich": ("nn.", "pycudnn.cli.", "pycudnn.cache_cli."),
    "PIL": ("nn.shell.",),
    "torch": ("nn.pytorch.",),
    "onnx": ("nn.onnx.",),
    "onnxruntime": ("nn.onnx.",),
    "mpi4py": ("nn.distributed.",),
}


def module_at(name):
    """The dotted name of the file that a name stands for, if it is one of ours."""
    path = ROOT.joinpath(*name.split("."))
    return name if path.with_suffix(".py").is_file() else f"{name}.__init__" if path.is_dir() else None


def imported_by(node, package):
    """Within functions too, but not those that are only for annotations."""
    if isinstance(node, ast.Import):
        yield from (module_at(alias.name) or alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = ".".join(filter(None, [package.rsplit(".", node.level - 1)[0] if node.level else "", node.module]))
        yield from (module_at(f"{base}.{alias.name}") or module_at(base) or base for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child, package)


@cache
def imports(folder):
    found = []
    for path in sorted((ROOT / folder).rglob("*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for target in imported_by(ast.parse(path.read_text(encoding="utf-8")), name.rpartition(".")[0]):
            found.append((name, target))
    return found


def part_of(name):
    """Its level, and its name in LEVELS."""
    package, _, rest = name.partition(".")
    rows = enumerate(LEVELS[package])
    parts = [(level, part) for level, row in rows for part in row.split() if f"{rest}.".startswith(f"{part}.")]
    assert parts, f"{name} needs a place in LEVELS"
    return max(parts, key=lambda found: len(found[1]))


@pytest.mark.parametrize("package", LEVELS)
def test_parts_import_only_from_below(package):
    inner = {(name, target) for name, target in imports(package) if target.startswith(f"{package}.")}
    placed = [(name, target, part_of(name), part_of(target)) for name, target in inner - UPWARD]
    assert len(placed) > 100
    assert not [(name, target) for name, target, own, other in placed if own != other and other[0] >= own[0]]


@pytest.mark.parametrize("package", LEVELS)
def test_no_files_import_each_other_in_a_circle(package):
    needs = {}
    for name, target in set(imports(package)) - UPWARD:
        needs.setdefault(name, set()).add(target)
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > 100  # it raises CycleError, with the circle


@pytest.mark.parametrize("package", LEVELS)
def test_other_packages_are_imported_only_where_they_belong(package):
    """So pycudnn knows nothing of nn, and neither knows of CuPy, the examples or the tests."""
    free = {*sys.stdlib_module_names, "pycudnn", package}
    others = {(name, top) for name, target in imports(package) if (top := target.partition(".")[0]) not in free}
    assert others and not [(name, top) for name, top in others if not f"{name}.".startswith(OUTSIDE.get(top, ()))]


def test_the_examples_need_no_peer():
    """Except for fine-tuning, which starts from a PyTorch model."""
    peers = [name for name, target in imports("examples") if target.partition(".")[0] in ("torch", "cupy")]
    assert not [name for name in peers if not name.startswith("examples.finetune")]


def test_the_cpu_path_never_asks_for_an_optional_package():
    code = """
import sys

class Watch:
    def find_spec(self, name, *rest):
        if name.partition(".")[0] in ("cuda", "nvidia", "torch", "cupy", "mpi4py", "PIL", "onnx"):
            sys.exit(f"{name} was imported")

sys.meta_path.insert(0, Watch())
import pycudnn
assert "nn" not in sys.modules
import numpy as np, nn

net = nn.compile(nn.Sequential().add(nn.SpatialConvolution(1, 2, 3, 3)).add(nn.ReLU()).add(nn.Dropout()))
x, (parameters, gradients) = np.ones((2, 1, 4, 4), np.float32), net.getParameters()
net.backward(x, net.forward(x))
nn.optim.adam(lambda _: (0.0, gradients), parameters, {})
print(net.output.shape)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("(2, 2, 2, 2)\n", "")
