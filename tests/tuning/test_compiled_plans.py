"""Plans that cuDNN compiles at run time are kept on disk."""

import numpy as np
import pytest

import nn
import pycudnn
from caching import H100, problem
from helpers import TOLERANCE, close, normal
from pycudnn.cudnn.plan import OperationGraph
from pycudnn.runtime import compiler
from pycudnn.tuning import engines


@pytest.mark.toolkit
def test_a_saved_plan_is_restored_unless_it_is_cut():
    graph = engines.operation_graph(problem(), H100.device)
    best = next(engines.candidates(H100.key(problem(), False), H100.device))
    saved = graph.plan(best.engine, best.knobs).saved()
    plan = graph.restored(best.engine, saved)
    assert (plan.workspace, plan.notes) == (best.workspace, best.notes)
    with pytest.raises(pycudnn.CudnnError):
        graph.restored(best.engine, saved[:100])


@pytest.mark.gpu
def test_a_compiled_plan_is_built_once(cache, gpu, rng, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "cache_directory", lambda: tmp_path)
    built, build = [], OperationGraph.plan

    def counted(graph, index, knobs):
        plan = build(graph, index, knobs)
        built.extend([index] * graph.compiles_at_run_time(index))
        return plan

    monkeypatch.setattr(OperationGraph, "plan", counted)
    layer = nn.SpatialConvolution(256, 512, 3, 3, 1, 1, 1, 1, 2).half()
    x, counts = normal(rng, 4, 256, 28, 28, dtype="float16"), []
    want = layer.clone().float().forward(x.astype(np.float32))
    layer, x = layer.cuda(), gpu.put(x)
    for _ in range(2):
        engines.cudnn_plan.cache_clear()
        cache.clear()
        entry = layer.resetMode().algorithms(x)["forward"]
        counts.append(len(built))
        for candidate in (candidate for candidate in entry.candidates if candidate.engine in built):
            close(layer.setMode(candidate).forward(x), want, TOLERANCE["float16"])
    assert counts[1] == counts[0] > 0
