"""The engine: add, abort, step. It knows token ids only, and no thread but its caller's."""

from dataclasses import dataclass

import numpy as np

from sv_backend.config import Role
from sv_backend.errors import GenerationError
from sv_backend.request import Request, Update
from sv_backend.runtimes.model import Model
from sv_backend.sampling.verdict import Verdict
from sv_backend.scheduling.scheduler import Plan, Scheduler
from sv_backend.step import Step


@dataclass
class Counters:
    """Running totals of the target's work."""

    steps: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0  # rows scored: one per sampling request, plus its verified drafts
    emitted_tokens: int = 0


class Engine:
    def __init__(self, scheduler: Scheduler, step: Step, models: dict[Role, Model]) -> None:
        self.scheduler = scheduler
        self.models = models
        self.counters = Counters()
        self._step = step

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        """The prompt must be valid ids, and shorter than the model length."""
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.remove(request)

    def step(self) -> list[Update]:
        if not self.busy:
            return []
        table = self.scheduler.table
        plan = self.scheduler.plan(lambda slots: self._step.policy.depths(table.lengths[slots]))
        verdict = self._step.run(table, plan)
        updates = [self._report(plan, verdict, i) for i in np.flatnonzero(plan.sampling).tolist()]

        self.counters.steps += 1
        self.counters.prefill_tokens += plan.prefill
        self.counters.decode_tokens += len(updates) + int(verdict.verified.sum())
        self.counters.emitted_tokens += sum(len(update.tokens) for update in updates)
        return updates

    def _report(self, plan: Plan, verdict: Verdict, index: int) -> Update:
        table, slot = self.scheduler.table, plan.slots[index]
        request = table.requests[slot]
        tokens = verdict.tokens[index, : verdict.emitted[index]].tolist()
        update = Update(request, tokens)
        update.drafted, update.verified = int(plan.depths[index]), int(verdict.verified[index])
        update.accepted = len(tokens) - (not verdict.failed[index])
        if request.params.logprobs is not None:
            update.logprobs = [verdict.logprobs[index, offset] for offset in range(len(tokens))]

        if stops := [i for i, token in enumerate(tokens) if token in request.stop_ids]:
            update.stop_after(stops[0] + 1)
        elif verdict.failed[index]:
            update.error = GenerationError(
                f"The target gave no finite logits at position {table.lengths[slot]}; check its "
                "weights, or use a wider dtype (bfloat16 or float32)."
            )
        elif table.lengths[slot] == table.limits[slot]:
            update.finish_reason = "length"
        request.output += update.tokens
        if update.finish_reason or update.error:
            self.scheduler.remove(request)
        return update
