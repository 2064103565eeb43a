"""Times one arm on one set of prompts."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sv_backend.request import Request
from sv_backend.serving.dispatcher import Dispatcher
from sv_backend.serving.output import Output


@dataclass
class Run:
    seconds: float = 0.0
    tokens: int = 0
    # Steps in which the target read no prompt. The helpers' prompt reading stays in.
    decode_seconds: float = 0.0
    decode_tokens: int = 0
    target_tokens: int = 0  # rows that the target scored, prompts aside
    drafted: int = 0
    verified: int = 0
    accepted: int = 0
    model_seconds: dict[str, float] = field(default_factory=dict)
    outputs: list[list[int]] = field(default_factory=list)


def time_run(
    dispatcher: Dispatcher,
    requests: list[Request],
    concurrency: int,
    progress: Callable[[int], object],
) -> Run:
    """A closed loop: as one request ends, the next starts. Text decoding is timed too."""
    engine, run = dispatcher.engine, Run(outputs=[[] for _ in requests])
    waiting = list(enumerate(requests))[::-1]

    def start_next() -> None:
        if waiting:
            index, request = waiting.pop()
            dispatcher.add(request, receive, index)

    def receive(delta: Output) -> None:
        if delta.error:
            raise delta.error
        run.outputs[delta.index] += delta.token_ids
        run.tokens += len(delta.token_ids)
        run.drafted += delta.drafted
        run.verified += delta.verified
        run.accepted += delta.accepted
        if delta.final:
            start_next()

    engine.scheduler.pool.forget(range(engine.scheduler.pool.count))  # an empty prefix cache
    for model in engine.models.values():
        model.stopwatch.seconds = 0.0
    for _ in range(concurrency):
        start_next()
    while engine.busy:
        before, tokens, began = replace(engine.counters), run.tokens, time.perf_counter()
        dispatcher.step()
        seconds = time.perf_counter() - began
        run.seconds += seconds
        run.target_tokens += engine.counters.decode_tokens - before.decode_tokens
        if engine.counters.prefill_tokens == before.prefill_tokens:
            run.decode_seconds += seconds
            run.decode_tokens += run.tokens - tokens
        progress(run.tokens - tokens)
    run.model_seconds = {role: model.stopwatch.seconds for role, model in engine.models.items()}
    return run
