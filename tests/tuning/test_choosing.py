"""The budget, the ranking, and what cuDNN makes of stored choices. None of this needs a GPU."""

from dataclasses import replace

import numpy as np
import pytest

import nn
import pycudnn
from caching import H100, entry, finish, problem, start
from helpers import close, passes
from pycudnn import Candidate, Entry
from pycudnn.cudnn.convolution import Problem
from pycudnn.ops.convolution.passes import samples_at_once
from pycudnn.tuning import engines, errata, ranking
from pycudnn.tuning.budget import Budget
from pycudnn.tuning.exact import exact_element
from pycudnn.tuning.find import Policy, find
from pycudnn.tuning.store import Store


def test_a_stream_of_new_shapes_gets_a_small_share_of_the_time():
    now, timed = [0.0], []
    budget = Budget(lambda: now[0])
    with pycudnn.configure(tuning_budget=0.5):
        for batch in range(1, 10_001):
            now[0] += 0.01
            if budget.allows_new(problem(batch)):
                with budget.spending():
                    now[0] += 0.05
                timed.append(batch)
        assert timed[:10] == list(range(1, 11)) and timed[-1] > 9000
        assert 0.04 * 100 < 0.05 * len(timed) < 0.06 * 100
        assert budget.allows_recurring(hits=16) and not budget.allows_recurring(hits=15)


def test_the_first_two_sizes_of_each_layer_are_always_timed():
    budget = Budget()
    with pycudnn.configure(tuning_budget=0):
        for dtype in "float32", "float16":
            assert [budget.allows_new(problem(batch, dtype=dtype)) for batch in (1, 2, 3)] == [True, True, False]
    with pytest.raises(ValueError, match="tuning_budget must be a number of seconds"):
        pycudnn.config.tuning_budget = float("nan")


def field(*pairs):
    """An untimed entry with candidates of these engines and workspaces."""
    candidates = [Candidate("forward", engine, ((0, n),), (), size) for n, (engine, size) in enumerate(pairs)]
    return replace(entry(source="guessed"), candidates=tuple(candidates))


def test_only_a_higher_limit_needs_another_race():
    guess = field((5, 900), (6, 100), (7, 0), (8, 0), (0, 0))
    raced = ranking.to_time(guess, 100)
    timed = ranking.with_times(guess, raced, [30.0, None, 10.0])
    assert [item.engine for item in timed.candidates] == [8, 6, 5, 0] and timed.rejected[0].engine == 7
    assert not ranking.to_time(timed, 100) and not ranking.to_time(timed, 0)
    assert [item.engine for item in ranking.to_time(timed, 900)] == [8, 6, 5]


@pytest.mark.parametrize(
    ("verdicts", "checked", "rejected"),
    [
        ({6: True}, True, False),
        ({6: None, 7: True}, True, False),
        ({6: False, 7: True}, False, True),
        ({}, False, False),
    ],
)
def test_a_winner_needs_one_other_engine_to_agree(verdicts, checked, rejected):
    before = field((5, 0), (5, 0), (6, 0), (7, 0))
    after = ranking.with_check(before, before.best, 0, lambda reference: ({5: True} | verdicts).get(reference.engine))
    assert after.best.checked == checked
    assert (after.rejected, after.best) == (((before.best,), before.candidates[1]) if rejected else ((), before.best))


@pytest.mark.parametrize("operation", ["forward", "backward_data", "backward_filter"])
def test_the_exact_element_follows_the_numpy_path(operation, rng):
    layer = nn.SpatialDilatedConvolution(4, 6, 3, 2, 2, 1, 2, 1, 1, 3, groups=2).double().noBias()
    x, dy = rng.standard_normal((2, 4, 6, 7)), rng.standard_normal((2, 6, 5, 5))
    output, gradInput, (gradWeight,) = passes(layer, x, dy)
    case = Problem(operation, "float64", x.shape, layer.weight.shape, dy.shape, (1, 2), (1, 2), (3, 1))
    want = (gradInput, gradWeight, output)[case.written]
    got = [exact_element(case, (x, layer.weight, dy), index) for index in np.ndindex(want.shape)]
    close(np.reshape(got, want.shape), want, 1e-13)


def test_errata_hold_for_their_versions_ranks_and_cards():
    flat = entry().key
    volume = flat._replace(problem=replace(flat.problem, stride=(1, 1, 1)))
    known = [errata.known_bug(volume._replace(cudnn=v), 23) for v in ("9.7.1", "9.8.0", "9.14.9", "9.15.0")]
    assert list(map(bool, known)) == [False, True, True, False]
    assert not errata.known_bug(flat._replace(cudnn="9.10.0"), 23)
    assert not errata.known_bug(flat._replace(cudnn="9.29.0"), 58)
    assert errata.known_bug(flat._replace(cudnn="9.29.0", device="RTX 5090 (sm_120, 170 SMs)"), 58)


def test_large_batches_are_split_and_large_samples_refused():
    sample = 64 * 56 * 56
    assert samples_at_once(problem(2**31 // sample)) == 2**31 // sample
    assert 2**29 < sample * samples_at_once(problem(2**31 // sample + 1)) <= 2**30
    with pytest.raises(ValueError, match=r"fewer than 2\^31 elements, got 2147483648"):
        samples_at_once(replace(problem(), input=(1, 64, 2**13, 2**12)))


@pytest.mark.toolkit
class TestStoredRankings:
    """Real plans, for a described H100."""

    @pytest.fixture
    def stored(self, cache):
        """A ranking that the heuristics would not give."""
        key = H100.key(problem(), False)
        listed = list(engines.candidates(key, H100.device))
        listed.sort(key=lambda item: -item.workspace)
        listed.insert(0, listed.pop(next(n for n, item in enumerate(listed) if item.engine == 1)))
        timed = [replace(item, time_us=10.0 + n, checked=True) for n, item in enumerate(listed)]
        return Entry(*key, tuple(timed), "timed")

    def choose(self, item, **policy):
        Store(pycudnn.cache.path).write([(item, True)])
        return find(problem(), Policy(**policy), H100)

    def test_it_is_used_and_serves_a_lower_limit(self, stored):
        assert self.choose(stored).candidate == stored.best
        modest = self.choose(stored, workspace_limit=0)
        assert modest.plan.workspace == 0 and modest.candidate in stored.runners_up

    @pytest.mark.parametrize("change", [{"cudnn": "9.1.0"}, {"device": "A100"}, {"cuda": 11}, {"allow_tf32": True}])
    def test_it_is_not_used_under_another_key(self, change, stored, cache):
        assert self.choose(replace(stored, **change)).candidate.time_us is None
        assert len(cache) == 2

    @pytest.mark.parametrize("flag", [False, True])
    def test_deterministic_takes_nothing_from_the_file(self, flag, stored):
        with pycudnn.configure(deterministic=True):
            choice = self.choose(replace(stored, deterministic=flag))
        assert choice.candidate == next(engines.candidates(choice.record.entry.key, H100.device)) != stored.best

    @pytest.mark.parametrize(
        "change",
        [{"engine": 9999}, {"knobs": ((2, 2**40),)}, {"workspace": 0}, {"workspace": 2**47}, {"notes": ("FFT",)}],
        ids=str,
    )
    def test_a_wrong_candidate_costs_a_warning(self, change, stored, cache):
        wrong = replace(stored, candidates=(replace(stored.best, **change), *stored.runners_up))
        with pytest.warns(UserWarning, match="is wrong"):
            choice = self.choose(wrong)
        assert choice.plan.workspace == choice.candidate.workspace and not cache.entries(source="timed")

    def test_a_ranking_with_nothing_for_the_limit_costs_a_warning(self, stored):
        with pytest.warns(UserWarning, match="candidates are missing"):
            assert self.choose(replace(stored, candidates=(stored.best,)), workspace_limit=0).plan.workspace == 0

    def test_tf32_cannot_come_in_by_the_file_or_a_pin(self, stored):
        fast = next(engines.candidates(stored.key._replace(allow_tf32=True), H100.device))
        with pytest.warns(UserWarning, match="needs allow_tf32"):
            assert "TENSOR_CORE" not in self.choose(replace(stored, candidates=(replace(fast, notes=()),))).plan.notes
        with pytest.raises(pycudnn.CudnnError, match=r"setMode pinned.*needs allow_tf32"):
            find(problem(), Policy(fast), H100)

    def test_a_new_erratum_overrules_the_file(self, stored, monkeypatch):
        monkeypatch.setattr(errata, "ERRATA", [errata.Erratum("forward", stored.engine, "is unsound")])
        with pytest.warns(UserWarning, match="is unsound"):
            assert self.choose(stored).candidate.engine != stored.engine
        assert stored.engine not in [item.engine for item in engines.candidates(stored.key, H100.device)]

    def test_a_pin_is_listed_beside_the_ranking(self, stored, cache):
        assert self.choose(stored, mode=stored.runners_up[-1]).plan.workspace == 0
        assert [(item.source, item.engine) for item in cache] == [
            ("timed", stored.engine),
            ("pinned", stored.runners_up[-1].engine),
        ]


MANY_SHAPES = """
import ctypes, functools, gc, threading
import pycudnn
from caching import H100
from pycudnn.cudnn.convolution import Problem
from pycudnn.runtime.stream import current_stream
from pycudnn.tuning import budget, cache, engines
from pycudnn.tuning.find import Policy, Site, find

# Bounds of a fifth of the usual, which a fifth of the shapes then fill as often.
cache._MOST_RECORDS //= 5
budget._MOST_LAYERS //= 5
engines.cudnn_plan = functools.lru_cache(engines.MOST_PLANS // 5)(engines.cudnn_plan.__wrapped__)
pycudnn.config.benchmark = False
planned, mallinfo2 = [], ctypes.CDLL(None).mallinfo2
mallinfo2.restype = type("Heap", (ctypes.Structure,), {"_fields_": [("counts", ctypes.c_size_t * 10)]})

def plan(height):
    site = Site.of(current_stream()) if pycudnn.device_count() else H100
    for width in range(1, 51, 5):
        shape = (1, 2, height, width)
        problem = Problem("backward_filter", "float64", shape, (2, 2, 1, 1), shape, (1, 1), (0, 0), (1, 1))
        find(problem, Policy(), site)
    planned.append(height)

for turn in range(1, 401):
    # Heights come mixed, since larger images get larger plans, and so a full cache of them weighs more.
    # The first image is one pixel, for which cuDNN loads other engines, of 8 MB, once.
    thread = threading.Thread(target=plan, args=[(turn - 1) * 153 % 400 + 1])
    thread.start()
    thread.join()
    if turn % 200 == 0:
        gc.collect()
        heap = mallinfo2()
        print(10 * len(planned), heap.counts[4] + heap.counts[7], sys.getallocatedblocks())  # mapped, and in use
"""


@pytest.mark.toolkit
def test_host_memory_levels_off_over_4000_shapes(tmp_path):
    """On the GPU if there is one, where each thread takes a cuDNN handle.

    It counts live bytes and objects, since the resident size swings by 20 MiB with fragmentation. The allowance is
    for cuDNN's heuristics, which keep 400 to 600 bytes of each problem.
    """
    output = finish(start(MANY_SHAPES, folder=tmp_path / "cache"))[0]
    (half, bytes_before, objects_before), (whole, bytes_after, objects_after) = np.loadtxt(output.splitlines())
    print(f"heap: {bytes_before / 2**20:.1f} MiB after {half:.0f} shapes, {bytes_after / 2**20:.1f} after {whole:.0f}")
    assert (half, whole) == (2000, 4000)
    assert bytes_after - bytes_before < 1024 * (whole - half) and objects_after < 1.05 * objects_before
