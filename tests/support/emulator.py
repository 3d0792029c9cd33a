"""Running our kernels as host C++. That checks their indexing and formulas, and never stands for a run on a GPU."""

import ctypes
import hashlib
import re
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from nn.core.arrays import address, steps_of
from planning import H100
from pycudnn import layout
from pycudnn.array import DeviceArray
from pycudnn.ops.call import Listing, _pack
from pycudnn.ops.convolution import tensor_maps
from pycudnn.runtime.memory import Memory

HEADER, RUNTIME = (Path(__file__).with_suffix(suffix) for suffix in (".h", ".cpp"))
QUALIFIERS = ["__device__=", "__global__=", "__forceinline__=inline", "__launch_bounds__(...)=", "__grid_constant__="]
OPTIONS = "-std=c++17 -w -Wno-psabi -pipe -fno-strict-aliasing -fPIC -fvisibility-inlines-hidden -fno-gnu-unique"
OPTIONS += " -fno-stack-protector"  # on Ubuntu, -nostdlib implies this, and a precompiled header must match
#: Instructions as C++, where {0}, {1}... are the operands and {bf16} says whether the type is that.
INSTRUCTIONS = {
    r"$|griddepcontrol|fence|setmaxnreg|wgmma\.(fence|commit)|cp\.async\.commit": "",
    r"wgmma\.wait": "__syncwarp()",
    r"cvt\.rn\.b?f16\.": "{0} = narrowed({bf16}, {1})",
    r"cvt\.rn\.b?f16x2": "{0} = narrowed({bf16}, {1}) | unsigned(narrowed({bf16}, {2})) << 16",
    r"cvt\.f32\.f16": "{0} = widened(false, {1})",
    r"max\.NaN": "{0} = {0} > {1} || {0} != {0} ? {0} : {1}",
    r"ex2": "{0} = exp2f({1})",
    r"rcp": "{0} = 1 / {0}",
    r"bar\.sync": "meet({0}, {1})",
    r"bar\.arrive": "arrive({0}, {1})",
    r"mbarrier\.init": "barrier({0}) = {{uint16_t({1}), uint16_t({1})}}",
    r"mbarrier\.arrive\.expect": "barrier({0}).change(1, {1})",
    r"mbarrier\.arrive": "barrier({0}).change(1, 0)",
    r".*mbarrier\.try_wait": "while (barrier({0}).phase == {1}) yield()",
    r"cp\.async\.bulk\.tensor\.2d": "fetch_box({0}, {1}, {2}, {3}, {4})",
    r"cp\.async\.bulk\.tensor\.4d": "fetch_box({0}, {1}, {2}, {3}, {4}, {5}, {6})",
    r"cp\.async\.bulk": "memcpy(shared_at({0}), {1}, {3}), barrier({2}).change(0, -int({3}))",
    r"cp\.async\.cg": "start_copy({0}, {1}, {2})",
    r"cp\.async\.wait": "finish_copies()",
    r"ldmatrix": "ldmatrix({trans}, {outputs}, {inputs})",
    r"mma\.sync.*k16": "mma({bf16}, 16, {outputs}, {{{{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}}})",
    r"mma\.sync.*k8": "mma({bf16}, 8, {outputs}, {{{{{4}, {5}}}, {{{6}}}}})",
    r"wgmma\.mma": "wgmma({bf16}, {last}, {outputs}, {inputs})",
}
STRING = r'"(?:[^"\\]|\\.)*"'


def _statement(match):
    text = "".join(part[1:-1] for part in re.findall(STRING, match[1]))
    operands = re.findall(r'"([=+]?)\w" *(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))', match[2])
    code = next(code for pattern, code in INSTRUCTIONS.items() if re.match(pattern, text))
    outputs = "{" + ", ".join(f"&{operand}" for mode, operand in operands if mode) + "}"
    inputs = ", ".join(operand for mode, operand in operands if not mode)
    facts = {"bf16": int("bf16" in text), "trans": int(".trans" in text), "last": text[-2:-1]}
    code = code.format(*(operand for _, operand in operands), outputs=outputs, inputs=inputs, **facts)
    return f"{{ using namespace emulator; {code}; }}"


def _kept(key, suffix):
    folder = Path(tempfile.gettempdir(), "pycudnn-emulator")
    folder.mkdir(exist_ok=True)
    key += HEADER.read_text() + RUNTIME.read_text() + OPTIONS
    return folder / (hashlib.sha256(key.encode()).hexdigest()[:20] + suffix)


def _compile(target, *arguments, source=None):
    with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as built:
        subprocess.run(["g++", *OPTIONS.split(), "-o", built.name, *arguments], input=source, text=True, check=True)
    Path(built.name).rename(target)


def _precompiled_header():
    """Parsing the standard library would take most of each kernel's time. g++ reads the text if it cannot use this."""
    header = _kept("header", ".h.gch")
    if not header.exists():
        header.with_suffix("").write_text(f'#include "{HEADER}"\n')
        _compile(header, "-xc++-header", HEADER)
    return header.with_suffix("")


def _runtime():
    library = _kept("runtime", ".so")
    if not library.exists():
        _compile(library, "-shared", "-O2", RUNTIME)
    return library


@cache
def _built(kernel):
    library = _kept(kernel.source + kernel.name + repr(INSTRUCTIONS), ".so")
    if not library.exists():
        macros = [f"-D{macro}" for macro in [*QUALIFIERS, "__CUDA_ARCH__=900", "_Pragma(x)="]]
        source = subprocess.run(
            ["cpp", "-w", "-P", "-xc++", *macros], input=kernel.source, text=True, capture_output=True
        ).stdout
        source = re.sub(rf"asm(?: volatile)?\(\s*((?:{STRING}\s*)+)([^;]*)\);", _statement, source)
        source = re.sub(r"extern __shared__ (\w+) (\w+)\[\];", r"auto* \2 = (\1*)emulator::shared_memory;", source)
        source = source.replace("__shared__", "static") + (
            'extern "C" bool launch(unsigned x, unsigned y, unsigned threads, void** arguments, const int* sizes) {'
            f"gridDim = {{x, y}}, blockDim = {{threads, 1}}; return emulator::run({kernel.name}, arguments, sizes); }}"
        )
        # The runtime brings the standard libraries, which are slow to link.
        linking = "-shared", "-nostdlib", "-xnone", _runtime()
        _compile(library, "-include", _precompiled_header(), "-xc++", "-", *linking, source=source)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_bool
    return launch


def _described(encode, array, sizes, steps, box, strides):
    """An `emulator::TensorMap`."""
    edges, stride = ([*map(int, box[0])], 0) if len(box) == 1 else (box[2:], strides[1])
    padded = ([*numbers, 1, 1][:4] for numbers in (sizes, [1, *steps], edges))
    return struct.pack("q13i", array._address, *(n for numbers in padded for n in numbers), stride).ljust(128, b"\0")


def _as_device_array(item):
    if not isinstance(item, np.ndarray):
        return item
    return DeviceArray(Memory(address(item), 0), address(item), item.shape, steps_of(item), item.dtype)


class Emulated(Listing):
    """Runs each launch at once. With few multiprocessors, blocks go round their loops even on small arrays."""

    def __init__(self, multiprocessors=3):
        super().__init__(SimpleNamespace(**vars(H100) | {"multiprocessors": multiprocessors}))
        self._scratch = []

    def scratch(self, shape, dtype):
        self._scratch.append(np.full(int(np.prod(shape)) * dtype.itemsize, 255, np.uint8))
        start = address(self._scratch[-1])
        return DeviceArray(Memory(start, 0), start, shape, layout.channels_last(shape), dtype)

    def launch(self, kernel, grid, threads, *arguments, shared=0):
        driver = SimpleNamespace(cuuint32_t=int, cuTensorMapEncodeTiled=None, cuTensorMapEncodeIm2col=None)
        with mock.patch.multiple(tensor_maps, _encoded=_described, cu=driver):
            packed = [*map(_pack, arguments)]
        assert shared <= H100.shared_memory
        pointers, sizes = (ctypes.c_char_p * len(packed))(*packed), (ctypes.c_int * len(packed))(*map(len, packed))
        grid = grid if isinstance(grid, tuple) else (grid, 1)
        assert _built(kernel)(*grid, threads, pointers, sizes), f"{kernel.name} hangs, or its arguments do not fit"

    def run(self, operator, *operands):
        operator.__wrapped__(self, *map(_as_device_array, operands))
        for finish in self.afterwards:
            finish()
