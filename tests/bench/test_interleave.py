import logging
import math
from itertools import count, groupby

import numpy as np
import pytest

from sv_backend import SamplingParams
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.interleave import interleave, run_alone
from sv_backend.bench.local import EngineArm, as_prompts
from sv_backend.bench.run import Arm, Job, Traffic
from sv_backend.config import Settings
from sv_backend.policies.auto.policy import Auto
from sv_backend.serving.output import Output
from sv_backend.startup.loading import load_models
from tests.toys import line

TOKENS = 64
PARAMS = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
EVERY_STEP = 1e-9  # seconds a slice


class Host:
    """A simulated clock. With a seed, the host's speed swings by 2x within minutes, and each step
    has 5% of noise besides."""

    def __init__(self, seed=None):
        self.time, self.steps = 0.0, []
        self._random = None if seed is None else np.random.default_rng(seed)
        self._waves = self._random and self._random.uniform((40, 0), (200, 7), (2, 2)).tolist()

    def now(self):
        return self.time

    def spend(self, seconds):
        if self._random:
            drift = sum(math.sin(math.tau * self.time / period + at) for period, at in self._waves)
            seconds *= 2 ** (drift / 4) * self._random.lognormal(sigma=0.05)
        self.time += seconds


class SimulatedArm(Arm):
    """One request at a time. A prompt is the tokens that a drafting arm gains from each step."""

    def __init__(self, host, step_seconds=0.1, drafts=False):
        self.host, self.step_seconds, self.drafts = host, step_seconds, drafts

    def run(self, job, share):
        traffic = Traffic(len(job.prompts), job.load, share)
        while traffic.unfinished:
            for index in traffic.due():
                left = job.params[index].max_tokens
                while left:
                    self.host.spend(self.step_seconds)
                    tokens = min(job.prompts[index] if self.drafts else 1, left)
                    left -= tokens
                    ending = None if left else "length"
                    traffic.receive(Output("", [0] * tokens, None, ending, index=index))
                    self.host.steps.append((self, share.tokens))
                    if traffic.unfinished and share.expired:
                        yield
        return traffic.run


def intervals(hosts, slice_seconds=1.0, step_seconds=0.1):
    """Of a second arm against the first, on each of that many hosts, after about 80 seconds."""
    found = []
    for host in map(Host, range(hosts)):
        arms = {"a": SimulatedArm(host), "b": SimulatedArm(host, step_seconds)}
        workload = Workload([1], PARAMS, [1], 6, requests=1, slice_seconds=slice_seconds)
        found.append(compare(arms, workload, clock=host.now)[1]["speedup"]["interval"])
    return np.array(found).T


def decides(low, high, truth):
    """Nine intervals in ten hold the truth, and nine in ten reach no further than 3% each way."""
    return np.mean((low <= truth) & (truth <= high)) >= 0.9 <= np.mean(high / low <= 1.03**2)


def test_on_a_drifting_host_an_arm_equals_itself_in_slices_but_not_in_whole_runs():
    assert decides(*intervals(100), truth=1)
    low, high = intervals(30, slice_seconds=0)
    assert not decides(low, high, truth=1) and np.median(high / low) > 1.1


@pytest.mark.parametrize("speedup", [0.95, 3])
def test_on_a_drifting_host_a_real_difference_is_measured(speedup):
    low, high = intervals(60, step_seconds=0.1 / speedup)
    assert decides(low, high, truth=speedup) and not any((low < 1) & (high > 1))


def test_the_interval_widens_with_the_variation_between_prompts():
    def width(prompts):
        host = Host()
        arms = {"plain": SimulatedArm(host), "drafting": SimulatedArm(host, drafts=True)}
        rows = compare(arms, Workload(prompts, PARAMS, [1], 6, requests=1), clock=host.now)
        low, high = rows[1]["speedup"]["interval"]
        return high / low

    assert width([2]) == pytest.approx(1) and width([1, 2, 4]) > 2


def test_fast_and_slow_arms_keep_pace_in_rotating_order():
    host = Host()
    arms = {
        name: SimulatedArm(host, 2**-power) for name, power in zip("abc", (3, 4, 5), strict=True)
    }
    interleave(arms, Job([1] * 4, [PARAMS] * 4, 1), clock=host.now)

    names = {arm: name for name, arm in arms.items()}
    tokens, leads = dict.fromkeys(names, 0), []
    for arm, so_far in host.steps:
        tokens[arm] = so_far
        leads.append(max(tokens.values()) - min(tokens.values()))
    # The first round has no pace to go by, so each arm takes a second. The slowest makes 8 tokens.
    assert max(leads) <= 32 and max(leads[100:]) == 8
    order = "".join(name for name, _ in groupby(names[arm] for arm, _ in host.steps))
    assert ("abc" + "bca" + "cab") * 3 in order


def test_an_arm_never_sees_the_pauses():
    host, job = Host(), Job([1] * 3, [PARAMS] * 3, [0, 1, 30])
    arms = {"a": SimulatedArm(host, 0.125), "b": SimulatedArm(host, 0.5)}
    run = interleave(arms, job, clock=host.now)["a"]
    assert run.slices > 20 and set(run.inter_token) == {0.125}
    assert (run.first_token, run.last_token, run.seconds) == ([0.125, 7.125, 0.125], [8, 15, 8], 38)


@pytest.fixture(scope="module")
def models(triple):
    settings = Settings(**triple, dtype="float32", max_batch_size=8, draft_length=3, overlap="on")
    loaded = load_models(settings)
    loaded.curves = {"target": line(4, 0.01), "draft": line(0, 0.1), "companion": line(0, 0.1)}
    texts = [f"{'a shared start ' * 3}{word}" for word in ("one", "two", "three", "four")]
    return settings, loaded, as_prompts(texts, loaded)


def job_of(prompts, concurrency):
    params = [SamplingParams(max_tokens=24, seed=seed, ignore_eos=True) for seed in range(4)]
    return Job(prompts, params, concurrency)


def test_engines_that_alternate_at_every_step_keep_their_caches_apart(models):
    settings, loaded, prompts = models
    sizes = {"target": 1, "sd": 3, "sv": 2}  # so that each puts other tokens in its first blocks
    arms = {
        name: EngineArm(settings.replace(policy=name, max_batch_size=size), loaded)
        for name, size in sizes.items()
    }
    job = job_of(prompts, 3)
    alone = {name: run_alone(arm, job) for name, arm in arms.items()}
    for first in range(2):
        for name, run in interleave(arms, job, EVERY_STEP, first).items():
            assert run.slices > 10 and run.outputs == alone["target"].outputs
            # Prefixes are reused within a run, but none is left from an earlier one.
            assert len(prompts[0]) < run.prompt_tokens == alone[name].prompt_tokens
            assert run.prompt_tokens < 3 * len(prompts[0])


def test_autos_timer_stops_while_its_drafts_wait_for_the_next_slice(models, monkeypatch):
    settings, loaded, prompts = models
    host, ticks, readings, construct = Host(), count(), [], Auto.__init__

    def with_watched_clock(self, context, clock):
        construct(self, context, clock=lambda: readings.append(clock()) or readings[-1])

    monkeypatch.setattr(Auto, "__init__", with_watched_clock)

    arms = {"auto": EngineArm(settings, loaded), "other": SimulatedArm(host, step_seconds=1e9)}
    run = interleave(arms, job_of(prompts, 4), EVERY_STEP, clock=lambda: host.time + next(ticks))[
        "auto"
    ]
    assert run.drafted and run.slices > 5
    assert 0 < readings[-1] - readings[0] < 1e9 < host.time


def test_arms_that_do_not_fit_together_alternate_by_whole_runs(models, caplog):
    settings, loaded, prompts = models
    arms = {name: EngineArm(settings.replace(policy="sd"), loaded) for name in "abcde"}
    params = SamplingParams(max_tokens=24, ignore_eos=True)
    with caplog.at_level(logging.WARNING, "sv_backend"):
        rows = compare(arms, Workload(prompts, params, [2, 4], 2, slice_seconds=EVERY_STEP))
    paused = [all(repeat["slices"] > 1 for repeat in row["repeats"]) for row in rows]
    assert paused == [True] * 5 + [False] * 5 and caplog.text.count("by whole runs") == 1
    assert all(row["same_output"] == row["requests"] for row in rows)
