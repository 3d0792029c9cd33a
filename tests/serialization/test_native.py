"""The native format."""

import argparse
import collections
import copy
import dataclasses
import functools
import json
import math
import pickle
import struct
import sys
import zlib
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import nn
import pycudnn
from helpers import close, normal, passes, sequential, small_net
from nn.serialization import classes

pytestmark = pytest.mark.usefixtures("nothing_registered")

SHARED = ("weight", "bias", "gradWeight", "gradBias")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


@pytest.fixture
def again(path):
    def saved_and_loaded(value):
        nn.save(path, value)
        return nn.load(path)

    return saved_and_loaded


def header_of(path):
    data = path.read_bytes()
    end = 8 + struct.unpack("<Q", data[:8])[0]
    return json.loads(data[8:end]), data[end:]


def description_of(path):
    return json.loads(header_of(path)[0]["__metadata__"]["description"])


def rewrite(path, change):
    """Edit the description, and give the file the checksum that the manual defines."""
    (header, data), description = header_of(path), description_of(path)
    change(description)
    metadata = header.pop("__metadata__")
    metadata["description"] = json.dumps(description)
    summed = metadata["description"].encode()
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        summed += f"{name} {entry['dtype']} {','.join(map(str, entry['shape']))}\n".encode()
        summed += data[slice(*entry["data_offsets"])]
    text = json.dumps({"__metadata__": metadata | {"checksum": f"crc32:{zlib.crc32(summed):08x}"}, **header}).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


# Plain data


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**80, -0.0, 0.1, math.inf, -math.inf, math.nan, "caf\xe9 \0\udc80\U0001f600", b"\0\xff", [], {}),
        *((), (1, (2.5, "x")), {1: 2, (1, 2): [None], None: {3}, "ref": {"ref": 1}}, np.dtype("float16")),
        *(np.float32(0.1), np.float64("-inf"), np.uint64(2**64 - 1), np.bool_(True), ml_dtypes.bfloat16(1.5)),
        SimpleNamespace(a=1, b=[2]),
    ],
    ids=ascii,
)
def test_a_value_keeps_its_type(value, again):
    loaded = again(value)
    assert type(loaded) is type(value) and repr(loaded) == repr(value)


@pytest.mark.parametrize(
    ("value", "described"),
    [
        (np.float32, {"type": "float32"}),
        (ml_dtypes.bfloat16, {"type": "bfloat16"}),
        (slice(1, None, -1), {"slice": [1, None, -1]}),
        (range(3), {"range": [0, 3, 1]}),
        (complex(1, math.inf), {"complex": [1.0, {"float": "inf"}]}),
        (frozenset("a"), {"frozenset": ["a"]}),
    ],
    ids=ascii,
)
def test_a_value_is_described_as_the_manual_says(value, described, again, path):
    assert repr(again(value)) == repr(value) and description_of(path)["root"] == described


def test_options_from_argparse(again, tmp_path):
    assert again(argparse.Namespace(rate=0.5, out=tmp_path)) == SimpleNamespace(rate=0.5, out=str(tmp_path))


@pytest.mark.parametrize("dtype", sorted(pycudnn.dtypes.C_NAMES, key=str), ids=str)
def test_arrays_of_every_type(dtype, again, rng):
    base = (rng.random((3, 4, 5)) * 100).astype(dtype)
    arrays = [
        base.copy(),
        base.copy().T,
        base.copy()[::-1, 1::2],
        base[:0],
        np.array(base[0, 0, 0]),
        base,
        base[::-1, 1],
    ]
    for loaded, array in zip(again(arrays), arrays, strict=True):
        assert type(loaded) is np.ndarray and loaded.dtype == dtype and loaded.flags.writeable
        np.testing.assert_array_equal(loaded, array, strict=True)


def test_arrays_that_lie_oddly(again):
    records = np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f4")])
    words = np.arange(4, dtype=np.int32)
    arrays = [records["b"], np.arange(3, dtype=">f8"), words, words.view(np.uint8), np.broadcast_to(words, (2, 4))]
    for loaded, array in zip(again(arrays), arrays, strict=True):
        np.testing.assert_array_equal(loaded, array)


def test_views_stay_views(device, again, path, rng):
    base = device.put(normal(rng, 50, 6))
    views = {"rows": base[2:5], "same": base[2:5], "column": base[:4, 1], "back": base[4:2:-1, ::-2], "far": base[40]}
    loaded = again(views)
    close(list(loaded.values()), list(views.values()))
    loaded["rows"][1, 1] = 7
    assert loaded["same"][1, 1] == loaded["column"][3] == loaded["back"][1, 2] == 7
    assert len(header_of(path)[1]) == 4 * (29 + 6)  # the rest of `base` is not written


def test_an_expanded_array_is_not_written_out(again, path):
    assert again(np.broadcast_to(np.float32(3), (10**6, 10**6)))[5, 5] == 3
    assert path.stat().st_size < 1000


def test_identity_cycles_and_depth(again):
    table = {"list": [], "array": np.ones(2)}
    table["list"] += [table, (table["list"], table["array"])]
    loaded = again(table)
    assert loaded["list"][0] is loaded and loaded["list"][1][0] is loaded["list"]
    assert loaded["list"][1][1] is loaded["array"]
    deep = ["end"]
    for _ in range(20_000):
        deep = [deep]
    deep, depth = again(deep), 0
    while deep != "end":
        deep, depth = deep[0], depth + 1
    assert depth == 20_001


def test_tensors_with_one_name_stay_apart(again):
    value = {
        "a.b": np.zeros(1),
        "a": {"b": np.ones(1)},
        "__metadata__": np.full(1, 2),
        1: np.full(1, 3),
        "1": np.full(1, 4),
    }
    assert repr(again(value)) == repr(value)


# Modules


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_a_net_keeps_its_type_statistics_and_mode(dtype, device, again, rng):
    net = device.move(small_net(), dtype)
    x, dy = device.put([normal(rng, 2, 3, 8, 8), normal(rng, 2, 5)], dtype)
    passes(net, x, dy)
    loaded = again(net.evaluate())
    assert all(type(array) is np.ndarray and array.dtype == dtype for array in loaded.parameters()[0])
    assert loaded.get(1).running_var.dtype == net.get(1).running_var.dtype
    assert repr(loaded) == repr(net) and not any(module.train or module.output.size for module in loaded.listModules())
    close(loaded.parameters(), net.parameters())
    with pycudnn.configure(deterministic=True):
        close(passes(device.move(loaded), x, dy), passes(net, x, dy))


def test_a_file_has_no_scratch_and_no_private_name(device, path, rng):
    net = device.move(small_net())
    nn.save(path, net)
    before = header_of(path)[0].keys(), description_of(path)
    passes(net, *device.put([normal(rng, 2, 3, 8, 8), normal(rng, 2, 5)]))
    nn.save(path, net)
    assert (header_of(path)[0].keys(), description_of(path)) == before
    assert '"_' not in json.dumps(before[1]) and "layers" not in json.dumps(before[1])


def test_settings_survive(again):
    net = small_net().autocast("bfloat16")
    net.get(0).setMode(1, None, 1).fastest().gradInput = None
    net.get(5).ceil()
    net.get(6).gradBias = None
    loaded = again(net)
    first = loaded.get(0)
    assert first.gradInput is None and first.bias is None and first._fastest and first._modes == net.get(0)._modes
    assert loaded.get(5).ceil_mode and loaded.get(6).gradBias is None and loaded.get(6).bias is not None
    assert loaded.forward(np.ones((2, 3, 8, 8), np.float32)).dtype == ml_dtypes.bfloat16


def test_skipped_gradients_stay_skipped(again, path, rng):
    layer, x = again(nn.Interpolation().skipGradients("flow")), [normal(rng, 1, 2, 3, 3), normal(rng, 1, 2, 3, 3)]
    assert [gradient is None for gradient in layer.backward(x, layer.forward(x))] == [False, True]
    assert description_of(path)["objects"][0]["fields"] == {"skipped": {"tuple": ["flow"]}}


@pytest.mark.gpu
def test_a_pinned_engine_is_left_out(again, rng):
    layer, x = nn.SpatialConvolution(8, 8, 3, 3).cuda(), pycudnn.asarray(normal(rng, 2, 8, 6, 6))
    layer.setMode(layer.algorithms(x)["forward"].best, 1)
    assert again(layer)._modes == {"backward_data": 1}


def test_shared_weights_stay_shared(device, again):
    first = device.move(nn.Linear(3, 3))
    first.table = device.put(np.ones(2, np.float32))
    first, second = again([first, first.clone(*SHARED, "table")])
    device.move(first, "float64")
    assert second.weight is first.weight and second.gradBias is first.gradBias and second.table is first.table


def test_flat_parameters_stay_flat(device, again, path):
    net = device.move(small_net())
    parameters, gradients = net.getParameters()
    loaded = again({"net": net, "x": parameters, "dx": gradients})
    assert len(header_of(path)[1]) == 2 * parameters.nbytes + 2 * 8 * 4  # and the running statistics
    x, dx = loaded["net"].getParameters()
    assert x is loaded["x"] and dx is loaded["dx"]
    close(loaded["net"].parameters(), net.parameters())
    x[...] = 3
    assert all((parameter == 3).all() for parameter in loaded["net"].parameters()[0])


def test_a_flat_vector_that_was_left_behind_is_not_saved(again, path):
    net = small_net()
    net.getParameters()
    loaded = again(net.add(nn.Linear(5, 1)))
    assert "parameters" not in header_of(path)[0]
    close(loaded.getParameters(), net.getParameters())


def test_users_fields_and_modules_that_refer_to_each_other(again):
    net = small_net()
    net.name, net._epoch, net.mean, net.loop = "mine", 3, np.arange(3.0), []
    net.loop.extend([net.loop, net.mean])
    net.get(0).partner, net.get(6).partner = net.get(6), net
    loaded = again(net).double().float()
    assert (loaded.name, loaded._epoch, loaded.mean.tolist()) == ("mine", 3, [0, 1, 2])
    assert loaded.loop[1] is loaded.mean and loaded.mean.dtype == np.float32
    assert loaded.get(0).partner is loaded.get(6) and loaded.get(6).partner is loaded and loaded.loop[0] is loaded.loop


def test_a_compiled_module_is_saved_as_its_plain_net(device, path, rng):
    net = device.move(small_net())
    compiled = nn.compile(net)
    parameters = compiled.getParameters()[0]
    passes(compiled, *device.put([normal(rng, 2, 3, 8, 8), normal(rng, 2, 5)]))
    for name in path.with_suffix(".t7"), path:
        nn.save(name, [sequential(compiled), compiled, net, parameters])
        outer, first, second, flat = nn.load(name)
        assert outer.get(0) is first is second and repr(first) == repr(net)
        close(first.parameters(), net.parameters())
    assert first.getParameters()[0] is flat


def test_saving_and_loading_draw_no_random_numbers(path):
    net, state = small_net(), nn.getRNGState()
    for name in path, path.with_suffix(".t7"):
        nn.save(name, net)
        nn.load(name)
    assert (nn.getRNGState() == state).all()


# Users' classes


class Scale(nn.Module):
    made = 0

    def __init__(self, size):
        Scale.made += 1
        self.weight, self._offset = np.arange(size), 1

    def updateOutput(self, input):
        return input * self.weight + self._offset


def test_a_registered_class(again):
    assert nn.register(Scale) is Scale
    layer, made = Scale(3), Scale.made
    loaded = again(sequential(layer))
    assert type(loaded.get(0)) is Scale and Scale.made == made
    close(loaded.forward(np.full(3, 2, np.float32)), np.array([1, 3, 5]))


def test_a_class_can_be_renamed_and_registered_late(path):
    nn.save(path, sequential(Scale(3)))
    with pytest.warns(UserWarning, match="unknown.*: Scale"):
        net = nn.load(path)
    assert nn.unknownClasses(net) == ["Scale"] and net.get(0).typename == "Scale" and net.get(0)._offset == 1
    with pytest.raises(nn.FormatError, match=r'Sequential\[0\] > Scale \(unknown class\).*register\(cls, "Scale"\)'):
        net.forward(np.ones(3, np.float32))
    nn.save(path, pickle.loads(pickle.dumps(copy.deepcopy(net))))

    @nn.register("Scale")
    class Renamed(Scale):
        pass

    close(nn.load(path).forward(np.ones(3, np.float32)), np.array([1, 2, 3]))


def test_a_users_class_is_never_taken_for_ours(path, monkeypatch):
    nn.register(Scale, "nn.LSTM")
    nn.save(path, Scale(2))
    assert description_of(path)["objects"][0]["user"] is True
    monkeypatch.setattr(classes, "_registered", {})
    for _ in range(2):
        with pytest.warns(UserWarning, match="unknown.*nn.LSTM"):
            nn.save(path, nn.load(path))


def test_a_class_can_leave_fields_out(again):
    @nn.register
    class Hooked(Scale):
        def __getstate__(self):
            return {name: value for name, value in vars(self).items() if name != "hook"}

    layer = Hooked(2)
    layer.hook = print
    layer.forward(np.ones(2, np.float32))
    assert vars(again(layer)).keys() == {"_place", "_slots", "_offset"}


def test_state_that_could_not_come_back_is_refused(path):
    class Slotted(nn.Module):
        __slots__ = ("gain",)

    class Packing(nn.Module):
        def __getstate__(self):
            return {"packed": 1}

    for layer, message in (Slotted(), "__dict__"), (Packing(), "__getstate__"):
        with pytest.raises(TypeError, match=message):
            nn.save(path, layer)
    for name in "forward", "_accept", "_results", "__doc__", "modes":
        setattr(layer := nn.SpatialConvolution(1, 1, 1, 1), name, 1)
        for target in path, path.with_suffix(".t7"):
            with pytest.raises(TypeError, match=f"attribute {name} has the name"):
                nn.save(target, layer)


@pytest.mark.parametrize("name", ["forward", "_accept", "_results", "_spare", "_branching", "forwardnodes"])
def test_a_file_sets_no_method_and_nothing_private(name, path):
    nn.save(path, nn.gModule([start := nn.Tanh()()], [start]))
    rewrite(path, setting("objects", 0, "fields", name, to=1))
    with pytest.raises(nn.FormatError, match=f"reserved name {name}"):
        nn.load(path)


def test_a_cached_property_is_a_field(again):
    @nn.register
    class Lazy(nn.Module):
        @functools.cached_property
        def table(self):
            return [1]

    (layer := Lazy()).table.append(2)
    assert again(layer).table == [1, 2]


def test_an_unknown_class_that_is_no_module_loses_nothing(path, monkeypatch):
    fields = {"cuda": True, "cuda_": 1, "modules": ["a"], "weight": 0.5, "bias": np.array([2**40 + 1]), "_place": "x"}
    fields |= {"output": "runs", "gradInput": 2, "typename": "y", "rate": 0.1}
    Options = nn.register(type("Options", (), {}))
    vars(options := Options()).update(fields)
    nn.save(path, options)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Options"):
        patch.setattr(classes, "_registered", {})
        unknown = nn.load(path)
    assert (unknown.typename, unknown.rate, unknown.weight_, unknown.cuda__) == ("Options", 0.1, 0.5, True)
    nn.save(path, unknown.clone())
    assert vars(nn.load(path)) == fields


def test_a_confusion_matrix(again):
    matrix = nn.optim.ConfusionMatrix(["cat", "dog"])
    matrix.batchAdd(np.float32([[1, 0], [1, 0]]), np.array([0, 1]))
    assert str(again(matrix)) == str(matrix) and again(matrix).mat.tolist() == [[1, 0], [1, 0]]


def test_a_registered_record(again):
    @nn.register
    @dataclasses.dataclass(frozen=True)
    class Options:
        rate: float

    assert again({Options(0.5): Options(1)}) == {Options(0.5): Options(1)}
    for wrong in Options(1), tuple, type("Slotted", (), {"__slots__": ("a",)}):
        with pytest.raises(TypeError, match="register"):
            nn.register(wrong)


@pytest.mark.parametrize("name", ["os.system", "subprocess.Popen", "nn.load", "nn.FormatError", "this.s"])
def test_a_file_cannot_name_anything_else(name, path):
    nn.save(path, nn.ReLU())
    rewrite(path, lambda description: description["objects"][0].update({"class": name}))
    with pytest.warns(UserWarning, match=name):
        assert type(nn.load(path)) is nn.Unknown
    assert "this" not in sys.modules


def test_what_cannot_be_saved_is_named(path):
    net = small_net()
    net.get(2).hook = lambda: None
    deep = ()
    for _ in range(70):
        deep = (deep,)
    loop = nn.Sequential()
    loop.modules.append(loop)
    for value, error, message in [
        ({"net": net}, TypeError, r"function \(at net.modules.2.hook\)"),
        ([type("Mine", (), {})()], TypeError, "Mine.*nn.register"),
        (collections.Counter(), TypeError, "Counter: use plain data$"),
        (frozenset([(1,)]), TypeError, "only numbers and strings"),
        (np.array(["a"]), TypeError, "type <U1"),
        (np.array([None]), TypeError, "type object"),
        (np.ma.masked_array([1], [True]), TypeError, "MaskedArray"),
        (deep, ValueError, "limit of 64"),
        (loop, ValueError, "holds itself"),
    ]:
        with pytest.raises(error, match=message):
            nn.save(path, value)
    with pytest.raises(TypeError, match="path first"):
        nn.save(net, path)
    assert not list(path.parent.iterdir())


# The file


def test_the_safetensors_package_reads_it(path):
    safetensors = pytest.importorskip("safetensors")
    net = small_net()
    nn.save(path, {"net": net, "odd": np.ones(3, np.uint8), "empty": np.ones((0, 2)), "count": np.array(4)})
    with safetensors.safe_open(path, "np") as file:
        close(file.get_tensor("net.modules.10.weight"), net.get(10).weight)
        assert file.get_tensor("count") == 4 and file.get_tensor("empty").shape == (0, 2)
        assert json.loads(file.metadata()["description"])["version"] == 1


def test_every_changed_byte_is_noticed(path):
    nn.save(path, {"layer": nn.Linear(2, 2), "n": 3})
    data = path.read_bytes()
    for position in range(len(data)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1 << position % 8]) + data[position + 1 :])
        with pytest.raises(nn.FormatError):
            nn.load(path)


def setting(*keys, to):
    def change(description):
        for key in keys[:-1]:
            description = description[key]
        description[keys[-1]] = to

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("version", to=2), "version 2 .* up to version 1; upgrade"),
        (setting("root", to={"ref": -1}), "refers to no object"),
        (setting("root", to=json.loads('{"tuple": [' * 70 + "]}" * 70)), "limit of 64"),
        (setting("objects", 1, "list", to=[{"ref": 0}]), "holds itself"),
        (setting("objects", 1, "list", to=[3]), "list of modules"),
        (setting("objects", 2, "fields", "_slots", to=None), "reserved name _slots"),
        (setting("objects", 2, "fields", "__class__", to=None), "reserved name"),
        (setting("objects", 2, "fields", "weight", to="text"), "weight to be a tensor"),
        (setting("objects", 2, "dtype", to="object"), "'object' is missing or unknown"),
        *(
            (setting("objects", 3, to={"tensor": "modules.0.weight", **view}), message)
            for view, message in [
                ({"offset": 1, "shape": [2, 2], "strides": [2, 1]}, "outside its storage"),
                ({"offset": 0, "shape": [2, 2], "strides": [-2, 1]}, "outside its storage"),
                ({"offset": 0, "shape": [2**40, 2**40], "strides": [0, 0]}, "impossible size"),
                ({"offset": 0, "shape": [2**20, 2**20], "strides": [0, 0]}, "more than the file holds"),
            ]
        ),
    ],
)
def test_a_false_description_is_refused(change, message, path):
    nn.save(path, sequential(nn.Linear(2, 2)))
    rewrite(path, change)
    with pytest.raises(nn.FormatError, match=message):
        nn.load(path)


def test_an_older_version_is_upgraded(path, monkeypatch):
    def rename(description):
        description["objects"][0]["fields"]["negval"] = description["objects"][0]["fields"].pop("slope")

    nn.save(path, nn.LeakyReLU())
    rewrite(path, setting("objects", 0, "fields", to={"slope": 0.5}))
    monkeypatch.setattr(nn.serialization.native, "_UPGRADES", [rename])
    monkeypatch.setattr(nn.serialization.native, "VERSION", 2)
    assert nn.load(path).negval == 0.5
