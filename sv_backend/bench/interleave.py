"""Runs several arms on one job in alternating time slices, so that drift in speed cancels.

The arms advance round by round, in rotating order. A round takes each of them to the same count of
output tokens, as far as the slowest gets in one slice. So a faster arm gets shorter slices, and all
arms are at the same prompt at about the same moment.
"""

import math
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import ExitStack, closing

from sv_backend.bench.run import Arm, Job, Run, Steps
from sv_backend.bench.timeshare import SLICE_SECONDS, Clock, Progress, Timeshare


def fit_together(arms: Collection[Arm], job: Job) -> bool:
    """Whether the KV cache has room for all to be in the middle of the job at once."""
    sharing = [arm for arm in arms if arm.shares_cache]
    return len(sharing) < 2 or all(arm.fits(job, len(sharing)) for arm in sharing)


def interleave(
    arms: Mapping[str, Arm],
    job: Job,
    slice_seconds: float = SLICE_SECONDS,
    first: int = 0,
    progress: Progress = lambda _: None,
    clock: Clock = time.perf_counter,
) -> dict[str, Run]:
    """Each arm's run. The arm at index `first` starts.

    With `slice_seconds` of 0, the runs are made whole, in turn, and each has the whole KV cache.
    """
    order = deque(arms)
    order.rotate(-first)
    for arm in arms.values():
        arm.prepare(job)
    shares = {name: Timeshare(progress=progress, clock=clock) for name in order}
    if slice_seconds:  # the parts rotate with the order, so no arm keeps the better memory
        sharing = [name for name in order if arms[name].shares_cache]
        for part, name in enumerate(sharing):
            shares[name] = Timeshare(part, len(sharing), progress, clock)
    seconds = slice_seconds or math.inf

    runs: dict[str, Run] = {}
    with ExitStack() as stack:
        steps = {
            name: stack.enter_context(closing(arm.run(job, shares[name])))
            for name, arm in arms.items()
        }
        stride = math.inf  # tokens per round; unknown before the first
        while unfinished := [name for name in order if name not in runs]:
            token_limit = min(shares[name].tokens for name in unfinished) + stride
            rates = []
            for name in unfinished:
                share = shares[name]
                if share.tokens >= token_limit:  # it overshot, since a step cannot be divided
                    continue
                tokens_before, seconds_before = share.tokens, share.seconds
                with share.slice(token_limit, seconds):
                    run = _resume(steps[name])
                if run:
                    runs[name], run.slices = run, share.slices
                elif (spent := share.seconds - seconds_before) > 0:
                    rates.append((share.tokens - tokens_before) / spent)
            if rates:
                stride = max(min(rates) * seconds, 1)
            order.rotate(-1)
    return {name: runs[name] for name in arms}


def run_alone(arm: Arm, job: Job) -> Run:
    arm.prepare(job)
    return run_to_end(arm.run(job, Timeshare()))


def run_to_end(steps: Steps) -> Run:
    while not (run := _resume(steps)):
        pass
    return run


def _resume(steps: Steps) -> Run | None:
    """Up to the next pause. Returns the run if that has ended."""
    try:
        next(steps)
    except StopIteration as end:
        run: Run = end.value
        return run
    return None
