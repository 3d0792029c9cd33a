"""Searching, and living with the results, on the GPU."""

import gc
import importlib.util
import json
import time
import warnings
from itertools import pairwise

import numpy as np
import pytest

import nn
import pycudnn
from caching import finish, start
from helpers import FLOATS, TOLERANCE, branches, close, normal, passes, sequential
from pycudnn.ops.convolution import passes as convolution
from pycudnn.runtime.driver import cu
from pycudnn.runtime.stream import current_stream
from pycudnn.tuning import engines, race

pytestmark = pytest.mark.gpu


def case(gpu, rng, dtype="float32", batch=4, size=12, planes=32):
    """A layer, its operands, and the float64 answers."""
    exact = nn.SpatialConvolution(planes, planes, 3, 3, 1, 1, 1, 1).double()
    x, dy = rng.standard_normal((2, batch, planes, size, size))
    return gpu.move(exact.clone(), dtype), gpu.put([x, dy], dtype), passes(exact, x, dy)


def sources(batch):
    return [entry.source for entry in pycudnn.cache if entry.problem.input[0] == batch]


@pytest.fixture
def races(monkeypatch):
    """Grows by one with each race."""
    held, real = [], race.Benchmark.race
    monkeypatch.setattr(race.Benchmark, "race", lambda self, plans: held.append(len(plans)) or real(self, plans))
    return held


STEP = """
import json, numpy as np, nn, pycudnn
from pycudnn.tuning import race

timings, real = [], race.time_each
race.time_each = lambda *arguments, **options: timings.append(1) or real(*arguments, **options)
layer = nn.SpatialConvolution(32, 32, 3, 3, 1, 1, 1, 1).cuda().autocast("bfloat16")
x = pycudnn.ones((4, 32, 12, 12))
for _ in range(2):
    layer.backward(x, layer.forward(x))
print(json.dumps([len(timings), [(used.engine, used.knobs, used.source) for used in layer.algorithms(x).values()]]))
"""


def test_a_second_process_times_nothing(cache):
    (timings, used), (timings_again, used_again) = (json.loads(finish(start(STEP))[0]) for _ in range(2))
    assert timings > 0 and timings_again == 0
    assert used_again == used and [source for *_, source in used] == ["timed"] * 3
    assert [entry.hits for entry in cache] == [4, 4, 4]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("dtype", [*FLOATS, "tf32"])
def test_right_engines_pass_the_check(dtype, cache, gpu, rng):
    layer, operands, want = case(gpu, rng, "float32" if dtype == "tf32" else dtype, batch=8, size=28)
    with pycudnn.configure(allow_tf32=dtype == "tf32"):
        close(passes(layer, *operands), want, TOLERANCE.get(dtype, 2e-3))
        for operation, used in layer.algorithms(operands[0]).items():
            assert used.problem.operation == operation and used.source == "timed" and used.hits == 1
            assert used.best.checked and used.tflops > 0


@pytest.mark.parametrize("fault", ["idle", "corner"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fast_wrong_candidate_is_rejected(fault, dtype, cache, gpu, rng, monkeypatch):
    layer, (x, _), want = case(gpu, rng, dtype)
    with pycudnn.configure(benchmark=False):
        rigged = layer.algorithms(x)["forward"].best
    cache.clear()
    build, bind, run = engines.OperationGraph.plan, race.Benchmark._bind, race.Benchmark.race

    def plan(graph, engine, knobs):
        built = build(graph, engine, knobs)
        built.rigged = (engine, knobs) == (rigged.engine, rigged.knobs)
        return built

    def is_rigged(plan):
        return getattr(plan, "rigged", False)  # our own kernel's plan is no graph's

    def wrongly(benchmark, plan, result, workspace):
        right = bind(benchmark, plan, result, workspace)

        def step(stream):
            if fault == "corner":
                right(stream)
                cu.cuMemsetD32Async(result.address + result.size - 64, 0, 16, stream)

        return step if is_rigged(plan) else right

    def fixed(benchmark, plans):
        return [0.001 if is_rigged(plan) else time for plan, time in zip(plans, run(benchmark, plans))]

    engines.cudnn_plan.cache_clear()
    monkeypatch.setattr(engines.OperationGraph, "plan", plan)
    monkeypatch.setattr(race.Benchmark, "_bind", wrongly)
    monkeypatch.setattr(race.Benchmark, "race", fixed)
    with pytest.warns(UserWarning, match=f"engine {rigged.engine} disagrees"):
        close(layer.forward(x), want[0], TOLERANCE[dtype])
    (entry,) = cache.entries()
    assert (rigged.engine, rigged.knobs) in [(item.engine, item.knobs) for item in entry.rejected]
    assert (entry.engine, entry.knobs) != (rigged.engine, rigged.knobs) and entry.best.checked


@pytest.mark.parametrize("filled_first", [False, True])
@pytest.mark.parametrize("limit", [0, 8 << 20])
def test_workspace_limits_hold(limit, filled_first, cache, gpu, rng, races):
    layer, operands, want = case(gpu, rng, batch=8, size=56, planes=64)
    if filled_first:
        passes(layer, *operands)
        assert max(item.workspace for entry in cache for item in entry.candidates) > 8 << 20
        cache._drop([entry.id for entry in cache])  # from memory, so that the file is what is left
        pycudnn.trim_memory()
        races.clear()
    with pycudnn.configure(workspace_limit=limit):
        close(passes(layer, *operands), want, 1e-5)
        assert all(used.workspace <= limit for used in layer.algorithms(operands[0]).values())
    assert pycudnn.memory_stats().workspace <= limit and bool(races) != filled_first


def test_a_damaged_file_costs_a_warning_and_a_search(cache, gpu, rng, races):
    layer, operands, want = case(gpu, rng)
    cache.path.write_text("not a database" * 100)
    with pytest.warns(UserWarning, match="is damaged") as caught:
        close(passes(layer, *operands), want, 1e-5)
    assert len(caught) == 1 and len(races) == 3 and sources(4) == ["timed"] * 3


def test_an_import_is_checked_but_not_timed(cache, gpu, rng, races, tmp_path):
    layer, operands, want = case(gpu, rng, "float16")
    before = layer.algorithms(operands[0])
    cache.export(tmp_path / "a.json")
    cache.clear()
    cache.import_(tmp_path / "a.json")
    assert not any(entry.best.checked for entry in cache)
    close(passes(layer, *operands), want, TOLERANCE["float16"])
    assert layer.algorithms(operands[0]) == before and len(races) == 3 and all(entry.best.checked for entry in cache)


@pytest.mark.parametrize("returns", ["in a loop", "among new shapes", "in a graph"])
def test_a_shape_that_keeps_returning_gets_tuned(returns, cache):
    layer = nn.SpatialConvolution(8, 8, 3, 3).cuda()
    x = pycudnn.ones((40, 8, 8, 8))
    with pycudnn.configure(tuning_budget=0):
        for batch in 1, 2, 3:
            layer.forward(x[:batch])
        assert [sources(batch) for batch in (1, 2, 3)] == [["timed"], ["timed"], ["guessed"]]
        if returns == "among new shapes":
            for batch in range(4, 24):
                layer.forward(x[:batch])
                layer.forward(x[:3])
            assert sources(3) == ["guessed"]
            pycudnn.config.tuning_budget = 1000
        step = nn.capture(layer.forward) if returns == "in a graph" else layer.forward
        for _ in range(2 if returns == "in a graph" else 5):
            step(x[:3])
    assert sources(3) == ["timed"]


TRAINING = """
import hashlib, numpy as np, nn, pycudnn
from helpers import sequential

nn.manualSeed(1)
rng = np.random.default_rng(1)
net = sequential(
    nn.SpatialConvolution(3, 16, 3, 3, 1, 1, 1, 1), nn.SpatialBatchNormalization(16), nn.ReLU(True),
    nn.SpatialMaxPooling(3, 3, 2, 2, 1, 1), nn.Dropout(0.3), nn.SpatialConvolution(16, 16, 3, 3, 2, 2, 1, 1),
    nn.SpatialAveragePooling(3, 3, 1, 1), nn.View(-1).setNumInputDims(3), nn.Linear(64, 5),
).cuda()
criterion = nn.CrossEntropyCriterion().cuda()
parameters, gradients = net.getParameters()
first = nn.numpy(parameters)
pycudnn.config.deterministic = True
for _ in range(20):
    x = pycudnn.asarray(rng.standard_normal((16, 3, 16, 16)), "float32")
    target = pycudnn.asarray(rng.integers(5, size=16))
    net.zeroGradParameters()
    net.backward(x, criterion.backward(net.forward(x), target))
    net.updateParameters(0.05)
last = nn.numpy(parameters)
assert np.isfinite(last).all() and (last != first).any()
print(hashlib.sha256(last.tobytes() + nn.numpy(net.get(1).running_var).tobytes()).hexdigest())
"""


def test_deterministic_repeats_across_processes(tmp_path):
    first, second = (finish(process)[0] for process in [start(TRAINING, folder=tmp_path / name) for name in "ab"])
    assert first == second and len(first) == 65


def test_deterministic_reuses_no_choice_made_without_it(cache, gpu, rng, races):
    layer, operands, want = case(gpu, rng)
    passes(layer, *operands)
    with pycudnn.configure(deterministic=True):
        close(passes(layer, *operands), want, 1e-5)
        after_timing = layer.algorithms(operands[0])
        assert [entry.hits for entry in cache] == [1] * 6
        cache.clear()
        assert layer.algorithms(operands[0]) == after_timing and len(races) == 3


def test_a_graph_outlives_its_workspace_and_its_plans(cache, gpu, rng):
    layer, (x, dy), want = case(gpu, rng)
    calls = []

    @nn.capture
    def step(x, dy):
        calls.append(None)
        layer.zeroGradParameters()
        return [layer.forward(x), layer.backward(x, dy), layer.parameters()[1]]

    for _ in range(3):
        step(x, dy)
    stream, size = current_stream(), pycudnn.memory_stats().workspace
    stream._reserve("workspace", size + (32 << 20))
    cache.clear()
    engines.cudnn_plan.cache_clear()
    engines.operation_graph.cache_clear()
    gc.collect()
    litter = [pycudnn.full(count, np.nan) for count in (max(size // 4, 1), x.size, layer.weight.size) * 3]
    close(step(x, dy), want, 1e-5)
    assert len(calls) == 2 and all(np.isnan(nn.numpy(tensor)).all() for tensor in litter)


def test_prepared_calls_hold_a_bounded_number_of_plans(cache, monkeypatch):
    monkeypatch.setattr(convolution, "MOST_PLANS", 4)
    layer, x = nn.SpatialConvolution(2, 2, 1, 1).noBias().cuda(), pycudnn.ones((12, 2, 4, 4))
    with pycudnn.configure(benchmark=False), pycudnn.Stream() as stream:
        for batch in range(1, 13):
            layer.forward(x[:batch])
        assert 0 < len(stream.calls) <= 4


@pytest.mark.parametrize("buffer", ["scratch", "workspace"])
def test_a_buffer_that_grows_drops_only_the_calls_that_use_it(buffer, cache, gpu, rng, monkeypatch):
    monkeypatch.setattr("pycudnn.ops.call._SMALL_SCRATCH", 0)
    layer, operands, want = case(gpu, rng)
    with pycudnn.configure(benchmark=False), pycudnn.Stream() as stream:
        for _ in range(2):
            passes(layer, *operands)
        _ = operands[0] + 1
        others = {key for key, steps in stream.calls.items() if buffer not in steps.buffers}
        assert 0 < len(others) < len(stream.calls)
        size = stream.buffers[buffer].size
        stream._reserve(buffer, size + (4 << 20))
        assert stream.calls.keys() == others
        litter = pycudnn.full(max(size // 4, 1), np.nan)
        close(passes(layer, *operands), want, 1e-5)
        assert np.isnan(nn.numpy(litter)).all()


def test_calls_with_little_scratch_stay_prepared_when_another_needs_much(cache, gpu, rng):
    layer, operands, want = case(gpu, rng)
    with pycudnn.configure(benchmark=False), pycudnn.Stream() as stream:
        for _ in range(2):
            passes(layer, *operands)
        before = dict(stream.calls)
        assert any("small scratch" in steps.buffers for steps in before.values())
        stream._reserve("scratch", 4 << 20)
        assert stream.calls == before
        close(passes(layer, *operands), want, 1e-5)


def test_a_split_batch_gives_the_same_results(cache, gpu, rng, monkeypatch):
    layer, operands, want = case(gpu, rng, batch=7)
    monkeypatch.setattr(convolution, "_TOO_MANY", 6 * operands[0][0].size)
    close(passes(layer, *operands), want, 1e-5)
    assert {entry.problem.input[0] for entry in cache} == {3, 1}


def test_more_than_2_to_the_31_elements(cache, rng):
    exact = nn.SpatialConvolution(8, 8, 3, 3, 1, 1, 1, 1).half().double()
    layer = exact.clone().half().cuda()
    corners = np.zeros((2, 8, 10, 10))
    corners[0, :, :8, :8], corners[1, :, 2:, 2:] = normal(rng, 2, 8, 8, 8, dtype="float16")
    x = pycudnn.zeros((2100, 256, 512, 8), "float16").transpose(0, 3, 1, 2)
    x[0, :, :10, :10], x[-1, :, -10:, -10:] = corners.astype("float16")
    assert x.size > 2**31
    layer.zeroGradParameters()
    with pycudnn.configure(benchmark=False):
        results = layer.forward(x), layer.backward(x, x)
    *want, gradients = passes(exact, corners, corners)
    for got, ends in zip(results, want):
        close([got[0, :, :10, :10], got[-1, :, -10:, -10:]], list(ends), TOLERANCE["float16"])
    close(layer.parameters()[1], gradients, TOLERANCE["float16"])
    del x, results, got, layer
    pycudnn.trim_memory()


def test_after_running_out_of_memory_a_smaller_batch_works(rng):
    exact = nn.SpatialConvolution(1, 4096, 1, 1)
    layer, x = exact.clone().cuda(), pycudnn.ones((2**16, 1, 32, 32))
    with pytest.raises(pycudnn.OutOfMemoryError, match=r"1048576\.0 MiB were asked for, .* MiB are free"):
        layer.forward(x)
    close(layer.forward(x[:1]), exact.forward(nn.numpy(x[:1])), 1e-5)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("order", ["theirs(), ours()", "ours(), theirs()"])
def test_torch_before_or_after(order, tmp_path):
    code = f"""
def ours():
    import nn, pycudnn
    layer = nn.SpatialConvolution(2, 2, 3, 3).noBias().cuda()
    layer.weight[...] = 1
    return float(layer.forward(pycudnn.ones((1, 2, 4, 4))).sum())

def theirs():
    import torch
    x = torch.ones(2, 2, 4, 4, device="cuda" if torch.cuda.is_available() else "cpu")
    return torch.nn.functional.conv2d(x[:1], x[:, :, :3, :3]).sum().item()

print({order}, {order})
"""
    assert finish(start(code, folder=tmp_path / "cache"))[0].split() == ["144.0"] * 4


def fill_card():
    """Tensors that leave at most 64 MiB free."""
    filler, size = [], 8 << 30
    while (free := cu.cuMemGetInfo()[0]) > 64 << 20:
        while size > 8 << 20 and size > free - (96 << 20):
            size //= 2
        filler.append(pycudnn.empty(size, "uint8"))
    return filler


@pytest.mark.alone
def test_a_full_card_runs_a_new_batch_size_and_saves_no_forced_choice(cache, gpu, rng):
    exact = nn.SpatialConvolution(64, 64, 3, 3, 1, 1, 1, 1)
    layer, values = exact.clone().cuda(), normal(rng, 80, 56, 56, 64)
    x = gpu.put(values).transpose(0, 3, 1, 2)
    layer.backward(x[:2], layer.forward(x[:2]))
    layer.clearState()
    pycudnn.trim_memory()
    room = pycudnn.empty(2 * x.size)  # for output and gradInput
    filler = fill_card()
    print(f"\nfilled the card to within {cu.cuMemGetInfo()[0] / 2**20:.1f} MiB")
    del room
    try:
        for _ in range(2):
            layer.backward(x, layer.forward(x))
        pycudnn.synchronize()
        squeezed = pycudnn.memory_stats().workspace
    finally:
        filler.clear()
    cache._save()
    assert sources(80) == ["guessed"] * 3
    wanted = max(entry.workspace for entry in cache if entry.problem.input[0] == 80)
    print(f"ran with a workspace of {squeezed} bytes, where the first choices want {wanted}")
    ends = values[[0, -1]].transpose(0, 3, 1, 2)
    want = [exact.forward(ends), exact.backward(ends, exact.output)]
    close([layer.output[::79], layer.gradInput[::79]], want, 1e-5)
    pycudnn.trim_memory()
    for _ in range(8):
        layer.backward(x, layer.forward(x))
    assert sources(80) == ["timed"] * 3


def resnet18():
    def convolve(planes, out, size, stride):
        layer = nn.SpatialConvolution(planes, out, size, size, stride, stride, size // 2).noBias()
        return sequential(layer, nn.SpatialBatchNormalization(out))

    net = sequential(convolve(3, 64, 7, 2), nn.ReLU(True), nn.SpatialMaxPooling(3, 3, 2, 2, 1, 1))
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    for planes, out in pairwise(widths):
        body = sequential(convolve(planes, out, 3, out // planes), nn.ReLU(True), convolve(out, out, 3, 1))
        shortcut = nn.Identity() if planes == out else convolve(planes, out, 1, 2)
        net.add(branches(body, shortcut)).add(nn.CAddTable()).add(nn.ReLU(True))
    return net


@pytest.mark.alone
def test_200_image_sizes_cost_little_more_than_heuristics(cache, rng):
    net, image = resnet18().cuda().autocast("float16").evaluate(), pycudnn.ones((2, 3, 512, 512))
    sizes = [(128 + number // 384, 128 + number % 384) for number in rng.choice(384**2, 205, replace=False).tolist()]

    def seconds(sizes, **settings):
        cache.clear()
        engines.cudnn_plan.cache_clear()
        with pycudnn.configure(**settings):
            begin = time.perf_counter()
            for height, width in sizes:
                net.forward(image[:, :, :height, :width])
            pycudnn.synchronize()
            return time.perf_counter() - begin

    seconds(sizes[200:])  # both runs find the kernels loaded
    guessing = seconds(sizes[:200], benchmark=False)
    tuning = seconds(sizes[:200], tuning_budget=type(pycudnn.config)().tuning_budget)
    stats = cache.stats()
    print(f"\nheuristics {guessing:.2f} s, tuning {tuning:.2f} s: {tuning / guessing:.2f}x")
    print(f"{stats['timed']} of {stats['entries']} problems were timed")
    assert tuning <= 1.3 * guessing and stats["timed"] >= 11 and stats["guessed"] > 200


@pytest.mark.parametrize("operation", ["forward", "backward_data", "backward_filter"])
@pytest.mark.parametrize("liar_wins", [False, True])
def test_a_dispute_with_one_reference_goes_to_the_right_engine(liar_wins, operation, cache, gpu, rng, monkeypatch):
    """The heuristics' first engine is right, and every other is rigged to be wrong in a way of its own."""
    layer, (x, _), _ = case(gpu, rng, "float32")
    with pycudnn.configure(benchmark=False):
        honest = layer.algorithms(x)[operation].engine
    cache.clear()
    build, bind = engines.OperationGraph.plan, race.Benchmark._bind

    def plan(graph, engine, knobs):
        built = build(graph, engine, knobs)
        built.lies, built.lie = engine != honest, 0x42000000 + (engine << 16)
        return built

    def wrongly(benchmark, plan, result, workspace):
        right = bind(benchmark, plan, result, workspace)
        if plan.lies and benchmark._problem.operation == operation:
            return lambda stream: (right(stream), cu.cuMemsetD32Async(result.address, plan.lie, 4, stream))
        return right

    engines.cudnn_plan.cache_clear()
    monkeypatch.setattr(engines.OperationGraph, "plan", plan)
    monkeypatch.setattr(race.Benchmark, "_bind", wrongly)
    monkeypatch.setattr(race.Benchmark, "race", lambda _, plans: [1.0 + (plan.lies != liar_wins) for plan in plans])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        entry = layer.algorithms(x)[operation]
    assert honest not in [item.engine for item in entry.rejected]
    assert entry.engine == honest and bool(entry.rejected) == liar_wins
