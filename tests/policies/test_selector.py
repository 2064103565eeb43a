from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sv_backend.policies.cost.curves import Curve
from sv_backend.policies.cost.model import Costs, Work
from sv_backend.policies.selector import select
from sv_backend.scheduling.scheduler import Plan
from tests.toys import line


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.integers(0, 12), st.integers(0, 999))
def test_matches_brute_force_on_convex_costs(depths, cap, seed):
    rng, depths = np.random.default_rng(seed), np.array(depths)
    acceptance = rng.choice([0, 1, *rng.random(6)], (len(depths), 3))
    slopes = np.sort(rng.random(min(cap, depths.sum())) ** 3)
    seconds = rng.uniform(0.2, 3) + np.concatenate([[0], np.cumsum(slopes)])

    def goodput(lengths):
        accepted = sum(np.cumprod(a)[:n].sum() for a, n in zip(acceptance, lengths, strict=True))
        return (len(depths) + accepted) / seconds[sum(lengths)]

    chosen = select(acceptance, depths, len(depths), seconds)
    options = [o for o in product(*(range(depth + 1) for depth in depths)) if sum(o) <= cap]
    assert tuple(chosen) in options
    assert goodput(chosen) == pytest.approx(max(map(goodput, options)))


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=9))
def test_the_envelope_is_convex_rising_and_never_above_a_measurement(seconds):
    tokens = [2**i for i in range(len(seconds))]
    curve = Curve.envelope(tokens, seconds)
    slopes = np.diff(curve(np.arange(1, 600)))
    assert (slopes >= -1e-9).all() and (np.diff(slopes) >= -1e-9).all()
    assert (curve(np.array(tokens)) <= np.array(seconds) + 1e-9).all()
    assert curve(tokens[-1]) == pytest.approx(seconds[-1])


def test_step_time_counts_the_helpers_and_prices_rows_behind_the_prompt():
    target = Curve.envelope([1, 8, 9], [10, 10, 12])
    costs = Costs({"target": target, "draft": line(1, 0), "companion": line(0, 1)})

    def seconds(prefill):
        lengths = np.array([5, 5])
        plan = Plan(np.arange(2), lengths, lengths, np.array([2, 1]), prefill)
        return costs.step_seconds(Work.of(plan).helped(plan.depths, plan.depths), 3, 2)

    assert seconds(0).tolist() == [15, 15, 15]
    assert seconds(100).tolist() == [15, 17, 19]


def test_the_rest_of_a_bucket_is_filled_with_the_best_remaining_tokens():
    depths, acceptance = np.array([3, 3]), np.array([[0.9, 0.1, 0.1], [0.2, 0.9, 0.1]])
    costs, seconds = Costs({}, buckets=(4, 8, 16)), 3.0 + np.arange(7)
    assert select(acceptance, depths, 2, seconds).tolist() == [1, 0]
    assert select(acceptance, depths, 2, seconds, lambda n: costs.fill(Work(2, 3), n)).tolist() == [
        1,
        2,
    ]


def test_overlapped_helpers_are_hidden_behind_the_contended_target():
    costs = Costs({"target": line(1, 1), "draft": line(3, 0)}, contended=line(1, 2))
    work = Work(1, drafting=(1, 1), overlapped=True)
    assert costs.step_seconds(work, 2).tolist() == [6, 6, 7]
