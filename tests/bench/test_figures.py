from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from sv_backend import SamplingParams
from sv_backend.bench.compare import Workload, compare, poisson
from sv_backend.bench.paired import ratio, rebase
from sv_backend.bench.run import Arm, Run, Traffic
from sv_backend.bench.summary import summarise
from sv_backend.bench.timeshare import Timeshare
from sv_backend.bench.verdict import verdict
from sv_backend.serving.output import Output


def test_the_interval_is_the_paired_t_interval_of_the_logarithms():
    ours, theirs = [12.0, 30.0, 21.0, 8.0], [10.0, 27.0, 16.0, 8.5]
    wanted = np.exp(stats.ttest_rel(np.log(ours), np.log(theirs)).confidence_interval())
    assert ratio(ours, theirs)["interval"] == pytest.approx(wanted)
    assert ratio([2.0], [1.0]) == {"median": 2, "min": 2, "max": 2, "mean": 2, "interval": None}


def test_arrivals_are_poisson_at_the_given_rate():
    gaps = np.diff(poisson(4, 2000, np.random.default_rng(0)))
    assert stats.kstest(gaps, "expon", (0, 1 / 4)).pvalue > 0.01
    assert stats.kstest(gaps, "expon", (0, 1 / 5)).pvalue < 1e-6


def traffic(count, load):
    clock = SimpleNamespace(now=100.0)
    return Traffic(count, load, Timeshare(clock=lambda: clock.now)), clock


def test_a_closed_loop_starts_a_request_as_another_ends():
    flow, clock = traffic(3, 2)
    assert list(flow.due()) == [0, 1] and not flow.due() and flow.seconds_to_next() is None
    clock.now = 101
    flow.receive(Output(token_ids=[7]))
    clock.now = 104
    flow.receive(Output("", [7, 8, 9], None, "length", drafted=5, verified=4, accepted=2))
    assert list(flow.due()) == [2]
    clock.now = 106
    flow.receive(Output(token_ids=[7], index=2))
    run = flow.run
    assert (run.first_token, run.inter_token, run.last_token) == ([1, 2], [1, 1, 1], [4])
    assert (run.seconds, run.tokens, run.target_tokens, flow.unfinished) == (6, 5, 7, 2)
    assert run.mean_verify_lengths == {0: 4}


def test_a_request_that_starts_late_is_timed_from_its_arrival():
    flow, clock = traffic(2, [0, 2])
    assert list(flow.due()) == [0] and not flow.due() and flow.seconds_to_next() == 2
    clock.now = 105
    assert list(flow.due()) == [1]
    flow.receive(Output(token_ids=[7], index=1))
    assert flow.run.first_token == [3]


def test_idle_time_is_counted_but_not_waited_for():
    flow, clock = traffic(2, [0, 60])
    for index in range(2):
        assert list(flow.due()) == [index]
        clock.now += 1
        flow.receive(Output(token_ids=[7], finish_reason="length", index=index))
    assert (flow.run.first_token, flow.run.seconds) == ([1, 1], 61)


def test_tokens_per_pass_leave_out_the_prefill_and_count_a_pass_that_a_stop_cuts_short():
    flow, _ = traffic(1, 1)
    flow.due()
    flow.receive(Output(token_ids=[1]))
    flow.receive(Output(token_ids=[2, 3, 4, 5], verified=5, accepted=3))
    flow.receive(Output(token_ids=[6, 7], verified=5, accepted=2, finish_reason="stop"))
    [row] = summarise({"sd": [flow.run]}, [["x"]], 1, None)
    assert row["tokens_per_target_pass"] == 3


def test_arms_take_turns_on_the_same_work_and_any_pair_can_be_compared():
    calls = []

    class Whole(Arm):
        def __init__(self, seconds, token):
            self.seconds, self.token = seconds, token

        def run(self, job, share):
            yield from ()
            calls.append((self.seconds, (job.prompts, [p.seed for p in job.params], job.load)))
            return Run(self.seconds, 8, [[self.token]] * len(job.prompts))

    arms = {"a": Whole(4, 0), "b": Whole(2, 1), "c": Whole(1, 1)}
    rows = compare(arms, Workload("pqrs", SamplingParams(), [], 2, 2, [5]))
    order, work = zip(*calls[3:], strict=True)
    assert order == (4, 2, 1, 2, 1, 4) and work == (work[0],) * 3 + (work[3],) * 3
    assert all(first != second for first, second in zip(work[0], work[3], strict=True))

    def figures(rows):
        return [(row["speedup"]["median"], row["same_output"]) for row in rows]

    assert figures(rows) == [(1, 4), (2, 0), (4, 0)]
    assert figures(rebase(rows, "b")) == [(0.5, 0), (1, 4), (2, 4)]


def words(concurrency=4, rate=None, **seconds):
    """The verdict on arms whose repeats took these times. At a rate, those are latencies."""
    runs = {
        arm: [Run(9 if rate else time, 8, last_token=[time]) for time in times]
        for arm, times in seconds.items()
    }
    labels = [[]] * len(seconds["target"])
    return verdict(summarise(runs, labels, None if rate else concurrency, rate))[0]


def test_the_verdict_claims_only_what_the_intervals_show():
    steady, noisy = [1, 1, 1, 1], [0.88, 1, 0.9, 1.02]
    assert words(target=steady, a=[0.5] * 4, b=[2] * 4, c=[1.01, 1, 1, 0.99], d=noisy) == (
        "At concurrency 4, by tokens/s. Faster than target: a (2.000x to 2.000x). "
        "Slower than target: b (0.500x to 0.500x). "
        "Within 3% of target: c (0.987x to 1.013x). "
        "Against target, inconclusive: d (0.938x to 1.187x; try 12 repeats). Fastest: a."
    )
    assert words(target=[2] * 4, a=steady, b=noisy).endswith("Fastest: inconclusive among b, a.")
    assert words(target=[2] * 4, a=steady, b=steady).endswith("a, with b within 3% of it.")
    assert "inconclusive: a (2.00x, but one repeat" in words(target=[2], a=[1])
    assert "nothing to compare" in words(target=steady)


def test_at_a_rate_the_verdict_goes_by_latency():
    assert words(rate=0.5, target=[2, 2], a=[1, 1]) == (
        "At 0.5 requests/s, by mean latency. Faster than target: a (2.000x to 2.000x)."
    )


def test_slower_steps_and_fairness():
    plain = Run(1, 1, decode_steps=[(2, 2, 1.0), (4, 4, 2.0)])
    steps = [(2, 3, 1.0), (2, 3, 2.0), (3, 4, 1.9), (4, 9, 4.0), (1, 1, 9.0)]  # the last: no match
    ours = Run(1, 1, decode_steps=steps, mean_verify_lengths={0: 3.0, 1: 1.0})
    _, row = summarise({"target": [plain], "sv": [ours]}, [["x", "y"]], 4, None)
    assert row["slower_steps"] == 0.25
    assert row["fairness"] == {"mean": 2, "jain": 0.8, "least_served": [(1, "y"), (3, "x")]}
