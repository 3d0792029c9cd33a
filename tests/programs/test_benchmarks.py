"""The zoo's benchmarks, on a tiny net."""

import json

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from benchmarks import imported
from benchmarks.__main__ import main
from benchmarks.cases import imported_cases
from benchmarks.measure import MEMORY_RATE, WrongResult

NETS = """
from torch import nn

def tiny():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 5))

NETS = {"tiny": (tiny, (12, 3, 8, 8)), "image": (lambda: nn.Conv2d(3, 4, 1), (12, 3, 8, 8)), "broken": (None, ())}
"""


@pytest.fixture
def nets(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    return tmp_path / "nets.py"


def test_a_case_is_checked_timed_and_profiled_though_another_fails(nets, tmp_path, capsys):
    options = ["--nets", nets, "--no-peers", "--json", tmp_path / "figures.json", "--profile", tmp_path / "profiles"]
    with pytest.raises(SystemExit, match="1 of 2 cases failed: broken-infer"):
        main(["broken-infer", "tiny-train", *map(str, options)])
    printed, cases = capsys.readouterr().out, json.loads((tmp_path / "figures.json").read_text())["cases"]
    assert "'NoneType' object is not callable" in printed and "gradient off by" in printed
    assert list(cases) == ["tiny-train"] and cases["tiny-train"]["ours_us"] > 0
    assert {"ours_peak_bytes", "peers_us", "peers_peak_bytes", "cold_s", "warm_s"} < cases["tiny-train"].keys()
    assert "total" in (tmp_path / "profiles" / "tiny-train.txt").read_text()


@pytest.mark.parametrize(("net", "kind"), [("tiny", "infer"), ("image", "train"), ("tiny", "backend")])
def test_both_sides_pass_the_check(nets, net, kind):
    workload = imported_cases(nets)[f"{net}-{kind}"]
    assert "output off by" in imported.ours(workload)["remark"]
    assert list(imported.peers(workload, ("torch-graph",))["peers_us"]) == ["torch-graph"]


def test_torch_compile_can_trace_a_class_of_the_file(tmp_path):
    source = """
import torch

class Gate(torch.nn.Module):
    def forward(self, x):
        return torch.sigmoid(x)

NETS = {"gate": (Gate, (2,))}
"""
    (tmp_path / "nets.py").write_text(source)
    net = imported.read_nets(tmp_path / "nets.py")["gate"][0]()
    assert torch.compile(lambda x: net(x), backend="eager", fullgraph=True)(torch.zeros(2)).tolist() == [0.5, 0.5]


def test_the_floor_counts_each_pass(nets):
    elements = 12 * 64 * (3 + 4) + 12
    assert imported.Problem(imported.Workload(nets, "image", True)).floor_us == pytest.approx(
        6 * elements / MEMORY_RATE
    )


@pytest.mark.parametrize(
    ("place", "factor", "named"), [(0, 1.1, "the output"), (3, 1.1, "1.weight"), (6, np.nan, "4.bias")]
)
def test_one_wrong_result_fails_the_check(nets, place, factor, named):
    problem = imported.Problem(imported.Workload(nets, "tiny", True))
    results = list(problem.references[1])
    problem.verify("ours", results)
    results[place] = results[place] * factor
    with pytest.raises(WrongResult, match=f"1 of 7 results .* {named} by"):
        problem.verify("ours", results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["tiny"], "no case 'tiny'"), (["--jobs", "0"], "at least 1"), (["--json", "absent/x.json"], "No such file")],
)
def test_bad_arguments_are_named(nets, arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(["--nets", str(nets), *arguments])
    assert message in capsys.readouterr().err
