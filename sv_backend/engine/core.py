"""The engine: add, abort, step. It knows token ids only, and no thread but its caller's."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from time import monotonic_ns, perf_counter

import numpy as np

from sv_backend.config import Role
from sv_backend.drafters.base import Proposal
from sv_backend.engine.step import Step
from sv_backend.errors import GenerationError
from sv_backend.policies.base import Selection
from sv_backend.request import Request, Update
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.pacing import Pacer
from sv_backend.sampling.verification import Verdict
from sv_backend.scheduling.overlap import OverlapChooser
from sv_backend.scheduling.scheduler import Plan, Scheduler


@dataclass
class Counters:
    """Running totals."""

    steps: int = 0
    seconds: float = 0.0
    prefill_tokens: int = 0
    decode_tokens: int = 0  # rows scored: one per sampling request, plus its verified drafts
    emitted_tokens: int = 0
    drafted: int = 0
    verified: int = 0
    accepted: int = 0
    # Over the draft tokens that had a prediction and then a verdict:
    judged: int = 0
    matched: int = 0
    predicted: float = 0.0
    verify_lengths: Counter[int] = field(default_factory=Counter)  # of requests that drafted

    def record(
        self, plan: Plan, selection: Selection, verdict: Verdict, updates: list[Update]
    ) -> None:
        verified = int(verdict.verified.sum())
        self.steps += 1
        self.prefill_tokens += plan.prefill
        self.decode_tokens += len(updates) + verified
        self.emitted_tokens += sum(len(update.tokens) for update in updates)
        self.drafted += sum(update.drafted for update in updates)
        self.verified += verified
        self.accepted += sum(update.accepted for update in updates)
        self.verify_lengths.update(verdict.verified[plan.depths > 0].tolist())
        if selection.predicted is not None:
            self.judged += int(verdict.observed.sum())
            self.matched += int(verdict.matched[verdict.observed].sum())
            self.predicted += float(selection.predicted[verdict.observed].sum())


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        step: Step,
        runners: dict[Role, ModelRunner],
        overlap: OverlapChooser,
    ) -> None:
        self.scheduler = scheduler
        self.runners = runners
        self.counters = Counters()
        self._step = step
        self._overlap = overlap
        self._pacer = Pacer()
        self._ahead: tuple[SpecBatch, Proposal] | None = None  # drafted during the last step

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        """The prompt must be valid ids, and shorter than the model length."""
        self.scheduler.add(request)
        self._pacer.add(request)

    def abort(self, request: Request) -> None:
        """Changes host state only, so it works after the device has failed."""
        if self._ahead and self.scheduler.running.get(request, -1) in self._ahead[0].plan.slots:
            self._discard_drafts()
        self.scheduler.remove(request)
        self._pacer.remove(request)

    def step(self) -> list[Update]:
        """An update for each request that gained a token or ended; there may be none."""
        if not self.busy:
            return []
        began, requests = perf_counter(), len(self.scheduler.running)
        try:
            outcome = self._advance(self._overlap.wanted(requests))
        except BaseException:
            self._discard_drafts()
            raise
        if not outcome:
            self._pacer.await_replay()
            return []
        plan, selection, verdict = outcome
        self.scheduler.prefixes.publish(plan.slots)
        updates = [self._report(plan, verdict, i) for i in np.flatnonzero(plan.sampling).tolist()]

        seconds = perf_counter() - began
        self.counters.record(plan, selection, verdict, updates)
        self.counters.seconds += seconds
        self._pacer.repay(self.scheduler.running, seconds)
        if not plan.prefill:
            self._overlap.record(requests, int(verdict.emitted.sum()), seconds)
        for model in self.runners.values():
            model.stopwatch.collect()
        return [update for update in updates if update.tokens or update.error]

    def _advance(self, overlap: bool) -> tuple[Plan, Selection, Verdict] | None:
        scheduler, step, table = self.scheduler, self._step, self.scheduler.table
        lookahead, resting = partial(step.policy.depths, table), self._pacer.resting
        if self._ahead:
            (batch, proposal), self._ahead = self._ahead, None
        elif plan := scheduler.plan(lookahead, overlap, resting):
            batch, proposal = step.propose(table, plan)
        else:
            return None

        def draft_the_rest() -> None:
            if overlap and (rest := scheduler.plan_beside(lookahead, batch.plan, resting)):
                self._ahead = step.propose(table, rest)

        return batch.plan, *step.verify(batch, proposal, draft_the_rest)

    def _discard_drafts(self) -> None:
        # They may still be writing, but the target's next pass waits for the helpers' stream.
        self._ahead = None
        self.scheduler.table.roll_back(self.scheduler.running_slots())

    def _report(self, plan: Plan, verdict: Verdict, index: int) -> Update:
        table, slot = self.scheduler.table, plan.slots[index]
        request = table.requests[slot]
        tokens = verdict.tokens[index, : verdict.emitted[index]].tolist()
        update = Update(request, tokens)
        update.drafted = int(plan.depths[index] + verdict.siblings[index])
        update.verified = int(verdict.verified[index])
        update.accepted = len(tokens) - (not verdict.failed[index])
        if request.params.logprobs is not None:
            update.logprobs = verdict.logprobs_of(index, request.params.logprobs)

        if stops := [i for i, token in enumerate(tokens) if token in request.stop_ids]:
            update.stop_after(stops[0] + 1)
        elif verdict.failed[index]:
            update.error = self._explain(slot, tokens)
        elif table.lengths[slot] == table.limits[slot]:
            update.finish_reason = "length"
        request.output += update.tokens
        if (guide := self._pacer.guides.get(request)) and not guide.may_draft:
            table.sampling["max_depth"][slot] = 0
        if update.tokens or update.error:
            history = request.history
            history.last_token, history.blocks = monotonic_ns(), int(table.block_counts[slot])
            history.first_token = history.first_token or history.last_token
        if update.finish_reason or update.error:
            self.scheduler.remove(request, reusable=not update.error)
            self._pacer.remove(request)
        return update

    def _explain(self, slot: int, accepted: list[int]) -> GenerationError | None:
        """Why no token follows the accepted ones. None if a later step is to try again."""
        table = self.scheduler.table
        request, position = table.requests[slot], table.lengths[slot]
        if guide := self._pacer.guides.get(request):
            if guide.error:
                return GenerationError(
                    f"The guide failed at position {position} ({guide.error}); simplify it."
                )
            if guide.deferred(tuple(accepted)):
                return None
        remedy = "check its weights, or use a wider dtype (bfloat16 or float32)"
        if request.constraints:
            remedy = f"see that the guide, bad_words and its vocabulary leave a token, or {remedy}"
        return GenerationError(
            f"The target gave no finite logits at position {position}; {remedy}."
        )
