"""Reading Torch7's files, and writing them back."""

import copy
import json
import math
import pickle
import struct
import warnings

import numpy as np
import pytest

import lua
import nn
import pycudnn
from helpers import DATA, close, normal, passes, small_net
from nn.serialization.t7.reader import parse
from nn.serialization.t7.values import Object, Table

TORCH7 = DATA / "torch7"
CASES = json.loads((TORCH7 / "t7.json").read_text())

pytestmark = [pytest.mark.filterwarnings("error:.*classes are unknown"), pytest.mark.usefixtures("nothing_registered")]


def cases(kind, *formats):
    chosen = [case for case in CASES if case["kind"] == kind and (not formats or case["format"] in formats)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.t7"


@pytest.fixture
def load(path):
    def from_bytes(data):
        path.write_bytes(data)
        return nn.load(path)

    return from_bytes


@pytest.fixture(autouse=True)
def no_timing():
    """These models have hundreds of small convolutions."""
    with pycudnn.configure(deterministic=True):
        yield


def tree(names, arrays):
    return [tree(name, arrays) for name in names] if isinstance(names, list) else arrays[names]


def model_of(case, value=None):
    value = nn.load(TORCH7 / case["file"]) if value is None else value
    for key in case["path"]:
        value = value[key]
    return value


def operands(case, device):
    arrays, dtype = np.load(TORCH7 / case["arrays"]), {"float": "float32", "double": "float64"}[case["dtype"]]
    return device.put(tree(case["input"], arrays), dtype), tree(case["output"], arrays)


# Recorded values


def check_value(got, want, arrays, seen, with_places=True):
    if not isinstance(want, dict):
        assert got == want and type(got) is type(want)
    elif "number" in want:
        assert repr(got) == want["number"]
    elif "hex" in want:
        assert (got if isinstance(got, bytes) else got.encode()).hex() == want["hex"]
    elif "ref" in want:
        assert got is seen[want["ref"]] if with_places or want["ref"] in seen else got.ndim == 1
    elif want["class"] == "function":
        assert isinstance(got, nn.LuaFunction)
    elif want["class"] == "table":
        seen[want["id"]] = got
        assert isinstance(got, list) == all(key == place + 1 for place, (key, _) in enumerate(want["items"]))
        assert len(got) == len(want["items"])
        for key, item in want["items"]:
            key = key - 1 if isinstance(got, list) else nn.LuaKey(key) if key is True else key
            check_value(got[key], item, arrays, seen, with_places)
    else:
        seen[want["id"]] = got
        assert isinstance(got, tuple) == want["class"].endswith("LongStorage")
        np.testing.assert_array_equal(np.asarray(got), arrays[want["array"]], strict=True)
        if with_places and want.get("size"):
            storage = seen.setdefault(want["storage"].get("id") or want["storage"]["ref"], got.base)
            assert got.base is storage and [stride // got.itemsize for stride in got.strides] == want["stride"]
            assert got.ctypes.data - storage.ctypes.data == (want["offset"] - 1) * got.itemsize


@cases("value")
def test_a_recorded_value(case, tmp_path):
    value, arrays = nn.load(TORCH7 / case["file"]), np.load(TORCH7 / case["arrays"])
    check_value(value, case["value"], arrays, {})
    for name in "again.t7", "again.safetensors":
        nn.save(tmp_path / name, value)
        check_value(nn.load(tmp_path / name), case["value"], arrays, {}, with_places=False)
    check_value(pickle.loads(pickle.dumps(copy.deepcopy(value))), case["value"], arrays, {}, with_places=False)


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
@cases("value", "ascii")
def test_windows_line_ends(case, start, load):
    text = start + (TORCH7 / case["file"]).read_bytes().replace(b"\n", b"\r\n") + b"\r\n"
    check_value(load(text), case["value"], np.load(TORCH7 / case["arrays"]), {})


@pytest.mark.parametrize(("kind", "dtype", "digits"), [("Float", "f4", 9), ("Double", "f8", 17), ("Half", "f2", 9)])
def test_a_long_line_of_numbers_of_every_size(kind, dtype, digits, load, rng):
    values = np.frombuffer(rng.bytes(400_000) + np.array([np.inf, -np.inf, np.nan], dtype).tobytes(), dtype)
    line, name = " ".join(f"{value:.{digits}g}" for value in values.tolist()), f"torch.{kind}Storage"
    loaded = load(f"4\n1\n3\nV 1\n{len(name)}\n{name}\n{values.size}\n{line}\n".encode())
    np.testing.assert_array_equal(loaded, values, strict=True)


def test_a_written_value_has_the_very_bytes_that_torch7_wrote(path):
    for name in "tensor", "number", "string", "cyclic", "tensor_types", "with_function", "scalars":
        nn.save(path, nn.load(TORCH7 / "t7" / f"{name}.t7"))
        assert path.read_bytes() == (TORCH7 / "t7" / f"{name}.t7").read_bytes(), name


def test_written_views_stay_views(path):
    nn.save(path, nn.load(TORCH7 / "t7" / "views.t7"))
    views = nn.load(path)
    views["base"][1, 4] = 77
    assert views["column"][1] == views["expanded"][2, 4] == 77


def test_tables_as_keys(load):
    loaded = load(lua.table({lua.table({"a": 1}, 5): "by table", "key": struct.pack("<ii", 3, 5), True: 2}))
    assert loaded[nn.LuaKey(loaded["key"])] == "by table" and loaded[True] == 2


def test_the_oldest_objects_and_functions(load):
    name = struct.pack("<i", 7) + b"nn.Tanh"
    assert type(load(struct.pack("<ii", 4, 1) + name + lua.table({}))) is nn.Tanh
    for start in struct.pack("<i", 6), struct.pack("<ii", 7, 1):
        function = load(start + name + lua.value([5]))
        assert function.bytecode == b"nn.Tanh" and function.upvalues[0]["value"] == 5
        with pytest.raises(nn.FormatError, match="cannot be run"):
            function()


# Recorded models


@cases("model")
def test_a_recorded_model(case, device):
    net, (input, output) = device.move(model_of(case)), operands(case, device)
    assert not any(module.train for module in net.listModules())
    for each in net, nn.compile(net):
        close(each.forward(input), output, 1e-4 if device.gpu else 1e-5)  # an engine may use Winograd's transform


@cases("model")
def test_a_recorded_model_through_both_formats(case, tmp_path):
    value, (input, output) = nn.load(TORCH7 / case["file"]), operands(case, CPU)
    for name in "again.safetensors", "again.t7":
        nn.save(tmp_path / name, value)
        value = nn.load(tmp_path / name)
        close(model_of(case, value).forward(input), output, 1e-5)
    close(pickle.loads(pickle.dumps(model_of(case, value))).clone().forward(input), output, 1e-5)


class CPU:
    put = staticmethod(lambda values, dtype: nn.core.arrays.map_arrays(lambda array: array.astype(dtype), values))


@cases("model")
def test_a_recorded_model_trains(case, device):
    net, (input, _) = device.move(model_of(case)).training(), operands(case, device)
    (parameters, gradients), adam = net.getParameters(), {"learningRate": 1e-3}

    def feval(_):
        nn.manualSeed(0)  # the same dropout at each step
        net.zeroGradParameters()
        output = net.forward(input)
        net.backward(input, nn.core.arrays.map_arrays(np.copy, output))
        return sum(float((item * item).sum()) for item in nn.core.moving.contents(output)), gradients

    losses = [nn.optim.adam(feval, parameters, adam)[1][0] for _ in range(4)]
    assert losses[-1] < losses[0]


def fields_by_class(path):
    """For each class in a file, the names of the fields that all its objects have."""
    with open(path, "rb") as file:
        waiting, seen, found = [parse(file, False)], set(), {}
    while waiting:
        value = waiting.pop()
        if isinstance(value, Table | Object) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Object):
                kinds = {(name, kind_of(field)) for name, field in value.table.named().items()}
                found[value.name, value.version] = found.get((value.name, value.version), kinds) & kinds
            waiting += [value.table] if isinstance(value, Object) else [item for pair in value.pairs for item in pair]
    return found


def kind_of(value):
    return "number" if type(value) in (int, float) else str(getattr(value, "dtype", type(value).__name__))


#: Fields that Torch7's passes make for themselves.
LAZY = {"finput", "fgradInput", "ones", "addBuffer", "save_mean", "save_std", "iheight", "iwidth", "oheight", "owidth"}
LAZY |= {"indices", "scale"}


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c["kind"] == "model" and not c["synthesized"] and c["format"] == "binary"],
    ids=lambda case: case["name"],
)
def test_we_write_every_field_that_torch7_wrote(case, path):
    nn.save(path, nn.load(TORCH7 / case["file"]))
    ours = fields_by_class(path)
    for cls, fields in fields_by_class(TORCH7 / case["file"]).items():
        missing = {name for name, _ in fields - ours[cls]} - LAZY - {"output", "gradInput", "train"}
        assert not missing, cls


def test_sharing_in_a_file_survives_a_move(device):
    towers = device.move(nn.load(TORCH7 / "t7" / "siamese.t7"), "float64").get(0)
    assert all(a is b for a, b in zip(*(tower.parameters()[0] for tower in towers.modules), strict=True))
    assert towers.getParameters()[0].size == towers.get(0).clone().getParameters()[0].size


def test_weights_are_not_copied_out_of_their_storage():
    parameters = nn.load(TORCH7 / "t7" / "flattened.t7").parameters()[0]
    assert len({id(parameter.base) for parameter in parameters}) == 1


# The flat order


def test_the_flat_order_is_that_of_torch7s_storage(device):
    net = nn.load(TORCH7 / "t7" / "flattened.t7")
    theirs = device.put(net.parameters()[0][0].base)
    ours = device.move(net).getParameters()[0]
    close(nn.flatFromTorch7(net, theirs), ours)
    close(nn.flatToTorch7(net, ours), theirs)
    with pytest.raises(ValueError, match=f"vector of {theirs.size} elements, in Torch7's flat order"):
        nn.flatFromTorch7(net, ours)


def test_training_resumes_from_a_checkpoint(device, rng, path):
    checkpoint = nn.load(TORCH7 / "t7" / "checkpoint.t7")
    net, saved = device.move(checkpoint["model"]), checkpoint["optimState"]
    assert saved["m"].shape == (97,) and saved["t"] == 3 and checkpoint["opt"]["schedule"].upvalues[0]["value"] == 0.1

    def in_c_order(arrays):
        return np.concatenate([array.ravel() for array in nn.numpy(arrays)]).astype(np.float64)

    (parameters, gradients), state = net.getParameters(), nn.flatFromTorch7(net, saved)
    for gradient in net.parameters()[1]:
        gradient[...] = normal(rng, *gradient.shape)
    x, g = map(in_c_order, net.parameters())
    m, v = 0.9 * saved["m"] + 0.1 * g, 0.999 * saved["v"] + 0.001 * g * g
    nn.optim.adam(lambda _: (0, gradients), parameters, state)
    close(
        in_c_order(net.parameters()[0]), x - 0.01 * math.sqrt(1 - 0.999**4) / (1 - 0.9**4) * m / (v**0.5 + 1e-8), 1e-6
    )
    nn.save(path, nn.flatToTorch7(net, state))
    assert nn.load(path)["t"] == 4
    close(nn.load(path)["m"], m, 1e-6)


# Fields


def linear(**fields):
    return lua.instance("nn.Linear", weight=np.eye(2, dtype=np.float32), **fields)


def test_an_unknown_class_keeps_its_fields_and_can_be_registered(load, path):
    layer = lua.instance("my.Shift", by=2.5, weight=np.ones(2, np.float32), forward=1, inner=lua.instance("Blah"))
    with pytest.warns(UserWarning, match="unknown.*: Blah, my.Shift"):
        net = load(lua.instance("nn.Sequential", modules=[linear(), layer]))
    assert nn.unknownClasses(net) == ["Blah", "my.Shift"] and len(net.parameters()[0]) == 2
    assert (net.get(1).by, net.get(1).lua_forward, net.get(1).inner.typename) == (2.5, 1, "Blah")
    with pytest.raises(nn.FormatError, match=r"Sequential\[1\] > my.Shift \(unknown class\)"):
        net.forward(np.ones(2, np.float32))
    with pytest.raises(TypeError, match=r"cannot save my.Shift as .t7 \(at modules.1\)"):
        nn.save(path, net)

    @nn.register("my.Shift")
    class Shift(nn.Module):
        def updateOutput(self, input):
            return input * self.weight + self.by

    nn.register(nn.Identity, "Blah")
    close(nn.load(path).forward(np.ones(2, np.float32)), np.full(2, 3.5))
    assert type(nn.load(path).get(1).inner) is nn.Identity


def test_users_fields_on_our_classes(load, path):
    fields = {"w2nn_offset": 7, "name": "up", "size": 3, "_slots": 1, "labels": ["a", "b"], "mean": np.ones(2)}
    fields |= {"lua_version": 5.1, "_spare": 1, "_clear": 1}
    net = load(lua.instance("nn.Sequential", modules=[linear()], **fields))
    nn.save(path, net)
    assert {name for name, _ in fields_by_class(path)["nn.Sequential", 1]} >= fields.keys()
    for each in net, nn.load(path):
        assert (each.w2nn_offset, each.name, each.lua_size, each.labels, each.size()) == (7, "up", 3, ["a", "b"], 1)


def test_a_method_that_lua_replaced_is_reported(load):
    with pytest.warns(UserWarning, match="replaced the method accGradParameters of nn.Linear"):
        layer = load(linear(accGradParameters=lua.function()))
    assert isinstance(layer.lua_accGradParameters, nn.LuaFunction)
    layer.backward(x := np.ones(2, np.float32), layer.forward(x))


def test_a_missing_gradInput_is_a_wish_unless_all_are_missing(load, path):
    def bare(name, **fields):
        return lua.head(name) + lua.table(fields)

    net = small_net()
    net.get(0).gradInput = None
    nn.save(path, net)
    assert [module.gradInput is None for module in nn.load(path).modules] == [True] + [False] * 10
    layers = [bare("nn.Linear", weight=np.eye(2, dtype=np.float32), gradWeight=np.ones(0)) for _ in range(2)]
    stripped = load(bare("nn.Sequential", modules=layers))
    close(passes(stripped, *np.ones((2, 2), np.float32))[1:], [np.ones(2), [np.ones((2, 2))] * 2])


def test_a_net_that_says_where_it_runs_loads_as_the_net(load):
    wrapped = lua.head("nn.GPU") + lua.value(["torch.CudaTensor", 2]) + lua.table({"modules": [linear()], "device": 2})
    assert type(load(wrapped)) is nn.Linear
    assert type(load(lua.instance("nn.DataParallelTable", modules=[linear(), linear()]))) is nn.Linear


def test_a_container_takes_the_type_of_its_parameters(load):
    layers = [linear(), lua.instance("nn.Tanh", _type="torch.DoubleTensor")]
    assert load(lua.instance("nn.Sequential", modules=layers)).forward(np.ones(2, np.float32)).dtype == np.float32
    assert load(layers[1]).forward(np.ones(2)).dtype == np.float64


def test_a_transposed_tie_is_reported(load):
    first = lua.head("torch.FloatTensor") + struct.pack("<i5q", 2, 2, 2, 2, 1, 1)
    stored = lua.head("torch.FloatStorage", 5) + struct.pack("<q", 4) + bytes(16)
    second = lua.head("torch.FloatTensor") + struct.pack("<i5qii", 2, 2, 2, 1, 2, 1, 4, 5)
    with pytest.warns(UserWarning, match="overlap without being the same"):
        load(lua.value([lua.instance("nn.Linear", weight=weight) for weight in (first + stored, second)]))


def test_one_module_at_two_places_runs(load, rng):
    layer = lua.instance("nn.Linear", 5, weight=np.float32([[0, 2], [3, 0]]))
    net = load(lua.instance("nn.Sequential", modules=[layer, struct.pack("<ii", 4, 5)]))
    close(passes(net, *np.ones((2, 2), np.float32))[:2], [np.array([6, 6])] * 2)
    assert net.get(0).weight is net.get(1).weight and net.getParameters()[0].size == 8


@pytest.mark.parametrize("planes", [2, 3])
def test_an_old_volumetric_full_convolution(planes, load, rng):
    layer, x = nn.VolumetricFullConvolution(2, planes, 3, 3, 3, padT=1, padW=0, padH=1), normal(rng, 1, 2, 3, 3, 3)
    sizes = {"nInputPlane": 2, "nOutputPlane": planes, "kT": 3, "kW": 3, "kH": 3, "pT": 1, "pW": 0, "pH": 1}
    arrays = {"weight": layer.weight.swapaxes(0, 1).copy(), "bias": layer.bias}
    close(load(lua.instance("nn.VolumetricFullConvolution", **sizes, **arrays)).forward(x), layer.forward(x), 1e-6)


def test_what_cudnn_torch_left_in_a_convolution_is_dropped(load):
    left = {"weight": np.ones((2, 3)), "scaleT": np.ones(1), "input_slice": np.ones(9), "stride": [1, 1]}
    for layer in (
        load(lua.instance("nn.SpatialConvolution", nInputPlane=3, nOutputPlane=2, kW=1, kH=1, **left)),
        load(lua.instance("cudnn.TemporalConvolution", inputFrameSize=3, outputFramesize=2, kH=1, **left)),
    ):
        assert layer.weight.shape[0] == 2 and not vars(layer).keys() & {*left, "outputFramesize"}


# Projects' own classes, with the fields that their files have


def test_fast_neural_style(load, device, rng):
    weight, bias, x = normal(rng, 3), normal(rng, 3), normal(rng, 2, 3, 6, 7)
    inner = lua.instance("nn.SpatialBatchNormalization", running_mean=np.zeros(12), running_var=np.ones(12))
    layers = [
        lua.instance("nn.InstanceNormalization", nOutput=3, eps=0.1, weight=weight, bias=bias, bn=inner, prev_N=4),
        lua.instance("nn.ShaveImage", size=2),
        lua.instance("nn.TotalVariation", strength=1e-6, x_diff=np.ones(2)),
        lua.instance("nn.InstanceNormalization", nOutput=3, eps=0, affine=False, running_mean=np.zeros(3), mode="x"),
    ]
    net = load(lua.value({"model": lua.instance("nn.Sequential", modules=layers), "opt": {"lr": 1e-3}}))["model"]

    def normalised(x, eps):
        return (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + eps)

    shaved = (normalised(x, 0.1) * weight[:, None, None] + bias[:, None, None])[..., 2:-2, 2:-2]
    close(device.move(net.get(0)).forward(device.put(x))[..., 2:-2, 2:-2], shaved, 1e-5)
    close(device.move(net).evaluate().forward(device.put(x)), normalised(shaved, 0), 1e-4)
    assert len(net.parameters()[0]) == 2


def test_waifu2x(load, rng):
    layers = [
        lua.instance("w2nn.AuxiliaryLossTable", i=2, output_table=[]),
        lua.instance("w2nn.ScaleTable", scale=np.ones(0)),
        lua.instance("w2nn.LeakyReLU", negative_scale=-0.1, negative=np.ones(0)),
        lua.instance("w2nn.InplaceClip01"),
    ]
    net, x, scale = (
        load(lua.instance("nn.Sequential", modules=layers)),
        normal(rng, 2, 3, 4, 4),
        normal(rng, 2, 3, 1, 1),
    )
    want = np.clip(np.where(x * scale > 0, x * scale, -0.1 * x * scale), 0, 1)
    close(net.evaluate().forward([x, [x, scale]]), want, 1e-6)


def test_openface(load, rng):
    columns = lua.instance(
        "nn.DepthConcat", 5, dimension=2, modules=[lua.instance("nn.Abs"), lua.instance("nn.Identity")]
    )
    fields = {"module": struct.pack("<ii", 4, 5), "transfer": lua.instance("nn.ReLU"), "kernelSize": [3, 5]}
    block, x = load(lua.instance("nn.Inception", modules=[columns], inputSize=2, **fields)), normal(rng, 2, 3, 3)
    close(block.forward(x), np.concatenate([abs(x), x]))


def test_char_rnn_warns_that_its_vocabulary_counts_from_one(load):
    with pytest.warns(UserWarning, match="nn.OneHot takes indices that count from 0.* vocabulary"):
        saved = load(
            lua.value({"rnn": lua.instance("OneHot", outputSize=2, _eye=np.eye(2)), "vocab": {"a": 1, "b": 2}})
        )
    assert saved["vocab"] == {"a": 1, "b": 2} and saved["rnn"].forward(np.array([1])).tolist() == [[0, 1]]


@pytest.mark.parametrize("spatial", [True, False])
def test_the_retired_classifier(spatial, load, device, rng):
    weight, x = rng.standard_normal((2, 3)), rng.standard_normal((2, 3, 4, 5))
    inner = lua.instance("nn.Linear", weight=weight)
    net = device.move(load(lua.instance("nn.SpatialClassifier", modules=[inner], spatialOutput=spatial)))
    y = np.einsum("kc,nchw->nkhw", weight, x)
    output, gradInput, _ = passes(net, device.put(x), net.forward(device.put(x)).copy())
    close(output, y if spatial else y.transpose(0, 2, 3, 1).reshape(-1, 2), 1e-12)
    close(gradInput, np.einsum("kc,nkhw->nchw", weight, y), 1e-12)


def test_indices_are_translated_by_the_fields_that_torch7_has(load):
    def fields(name, *names, **saved):
        with warnings.catch_warnings(action="ignore"):
            module = load(lua.instance(name, **saved))
        return [getattr(module, name) for name in names]

    assert fields("nn.Narrow", "dimension", "index", "length", dimension=-1, index=2, length=3) == [-1, 1, 3]
    assert fields("nn.Transpose", "permutations", permutations=[[1, 3]]) == [[[0, 2]]]
    assert fields("nn.Replicate", "dim", "ndim", nfeatures=2, dim=2, ndim=2) == [1, 2]
    for saved, want in (0, None), (1, 0):
        assert fields("nn.LookupTable", "paddingValue", weight=np.eye(2), paddingValue=saved) == [want]
    for saved, want in (-100, -100), (0, -1), (3, 2):
        assert fields("nn.ClassNLLCriterion", "ignoreIndex", ignoreIndex=saved) == [want]
    inner = lua.instance("nn.ClassNLLCriterion", sizeAverage=False)
    assert fields("nn.CrossEntropyCriterion", "sizeAverage", nll=inner, sizeAverage=True, oldSizeAverage=True) == [
        False
    ]
    assert fields("cudnn.SoftMax", "mode") == ["CUDNN_SOFTMAX_MODE_CHANNEL"]
    assert fields("cudnn.SpatialAveragePooling", "count_include_pad", kW=2, kH=2, count_include_pad=False) == [True]


# Graphs


def test_a_graph_of_two_thousand_nodes(tmp_path):
    node = start = nn.Identity()()
    for _ in range(1000):
        node = nn.CAddTable()([nn.AddConstant(1)(node), start])
    net = nn.gModule([start], [node])
    for name in "deep.t7", "deep.safetensors":
        nn.save(tmp_path / name, net)
        net = pickle.loads(pickle.dumps(nn.load(tmp_path / name))).clone()
        close(passes(net, *np.ones((2, 1), np.float32))[:2], [np.array([2001]), np.array([1001])])


def links_of(path):
    """What Torch7's passes read of a saved gModule, with each node's data given as its place in `forwardnodes`."""
    with open(path, "rb") as file:
        fields = parse(file, False).table.named()
    places = {node.table.named()["data"]: place for place, node in enumerate(fields["forwardnodes"].sequence())}

    def link(node):
        data, children = node.table.named()["data"], node.table.named()["children"]
        own, parents = data.named(), data.named()["mapindex"]
        for table in parents, children:
            assert all((item, place) in table.pairs for place, item in enumerate(table.sequence(), 1))
        onward = sorted(places[child.table.named()["data"]] for child in children.sequence())
        module = own.get("module")
        if getattr(module, "name", None) == "nn.Sequential":  # which may spell out an in-place layer's work first
            module = module.table.named()["modules"].sequence()[-1]
        does = getattr(module, "name", None), own.get("selectindex"), own.get("nSplitOutputs")
        return places[data], does, [places[parent] for parent in parents.sequence()], onward

    backward = [link(node) for node in fields["backwardnodes"].sequence()]
    order = [place for place, *_ in backward]
    assert all(order.index(place) < order.index(child) for place, _, _, children in backward for child in children)
    sizes = [len(fields[graph].table.named()[part].sequence()) for graph in ("fg", "bg") for part in ("nodes", "edges")]
    ends = link(fields["innode"]), link(fields["outnode"]), fields["nInputs"]
    return [link(node) for node in fields["forwardnodes"].sequence()], sorted(backward), sizes, ends


@pytest.mark.parametrize("name", ["nngraph_two_in_two_out.t7", "nngraph_unet.t7"])
def test_a_written_graph_is_linked_as_torch7_linked_it(name, path):
    nn.save(path, nn.load(TORCH7 / "t7" / name))
    assert links_of(path) == links_of(TORCH7 / "t7" / name)


def test_the_oldest_graphs(load):
    """The first node hands out the inputs, there is no `modules`, and nothing checks a split."""

    def data(number):
        return struct.pack("<ii", 3, number)

    def made(number, parents, **fields):
        return lua.table({"mapindex": parents, **fields}, number)

    first = made(2, [data(1)], module=lua.instance("nn.SplitTable", dimension=1))
    source = made(1, [first, made(3, [data(1)], module=lua.instance("nn.Identity"))])
    rest = [made(4, [data(2)], selectindex=2), made(5, [data(4), data(3)], module=lua.instance("nn.CSubTable"))]
    nodes = [lua.instance("nngraph.Node", data=each) for each in (source, data(2), data(3), *rest, made(6, [data(5)]))]
    net = load(lua.instance("nn.gModule", forwardnodes=nodes))
    output, gradInput, _ = passes(net, [np.float32([[1], [5]]), np.float32([2])], np.float32([1]))
    close([output, gradInput], [np.array([3]), [np.array([[0], [1]]), np.array([-1])]])
