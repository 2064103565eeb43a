"""The policy `auto`: trimming, with each helper used only while and where it pays.

A request drafts by the model, by lookup, or not at all. Unless `may_stop_early`, every choice is
made before a token is drawn, which keeps `rejection` exact.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.policies.auto.planner import Planner
from sv_backend.policies.auto.stopping import worth_extending
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.policies.cost.model import Work
from sv_backend.policies.siblings import Siblings
from sv_backend.policies.trimming import Trimming
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.verification import Verdict
from sv_backend.scheduling.slots import SlotTable

_PLAIN_STEPS = 4  # of those with no draft, one in this many is timed


@dataclass(frozen=True)
class _Mixed(Proposal):
    modelled: np.ndarray  # [B] drafted by the model; the others by lookup
    scored: np.ndarray  # [B] and scored by the companion
    catching_up: float  # seconds foreseen for the helpers' backlogs


class Auto(Trimming):
    def __init__(
        self, context: PolicyContext, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        super().__init__(context)
        self.max_len = min(n for role, n in context.max_lens.items() if role != "companion")
        self.planner = Planner(context, self.costs)
        self.controller = self.planner.controller
        self._by_draft = context.predictor(DRAFT_SIGNALS)
        self.controller.unscored.add(*self._by_draft.earlier)
        self.controller.scored.add(*self.predictor.earlier)
        self._siblings = Siblings()
        self._clock, self._began = clock, 0.0

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self.planner.depths(table, slots, super().depths(table, slots))

    def propose(self, batch: SpecBatch) -> Proposal:
        self._began, plan, context = self._clock(), batch.plan, self.context
        assert context.drafter
        context.drafter.follow(batch)
        if context.companion and self.planner.steady.companion_saves:
            context.companion.follow(batch)
        if not batch.depth:
            return Proposal.blank(batch, 0)

        modelled, scored = self.planner.helpers(batch)
        catching_up = self.planner.catching_up(batch, modelled, scored)
        if modelled.any():
            part = batch.only(modelled)
            review = partial(self._review, part) if context.may_stop_early else None
            proposal = context.drafter.propose(part, review)
            batch.shorten(np.where(modelled, part.plan.depths, plan.depths))
        else:
            proposal = Proposal.blank(batch, context.vocab_size)
        if plan.depths[~modelled].any():
            context.lookup.write(batch.only(~modelled), proposal)
        proposal = self.score(batch.only(scored), proposal)
        return _Mixed(proposal.probs, proposal.signals, modelled, scored, catching_up)

    def _review(self, batch: SpecBatch, proposal: Proposal, drafted: int) -> None:
        depths, recent = batch.plan.depths, self.controller.unscored
        chances = self._by_draft.predict(proposal.signals[:, :drafted].numpy(), batch.greedy)
        survival = np.cumprod(chances * (np.arange(drafted) < depths[:, None]), 1)
        load, rate = Work.of(batch.plan), self.planner.now.rate
        sample = recent.chances(recent.acceptance)[-64:]
        more = worth_extending(survival, depths > drafted, sample, self.costs, load, rate)
        batch.shorten(np.where(more, depths, drafted))

    def predict(self, batch: SpecBatch, proposal: Proposal) -> np.ndarray:
        assert isinstance(proposal, _Mixed)
        signals = proposal.signals.cpu().numpy()
        self._signals, self._modelled = signals, proposal.modelled
        # The helpers have just ended. Their time depends on the draft, so it waits for `learn`.
        self._helped = self.work(batch, proposal), self._lap(), proposal.catching_up
        # Each predictor has signals for some requests. Of several, the last counts.
        sources = {self.planner.by_lookup: ~proposal.modelled, self._by_draft: proposal.modelled}
        self._predictions = []
        chances = np.zeros(signals.shape[:2])
        for predictor, rows in (sources | {self.predictor: proposal.scored}).items():
            if rows.any():
                chances[rows] = predictor.predict(signals[rows], batch.greedy[rows])
                self._predictions.append((predictor, rows, chances.copy()))
        return chances

    def work(self, batch: SpecBatch, proposal: Proposal) -> Work:
        assert isinstance(proposal, _Mixed)
        depths = batch.plan.depths
        return Work.of(batch.plan).helped(depths * proposal.modelled, depths * proposal.scored)

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        assert isinstance(proposal, _Mixed)
        if not self.context.use_siblings:
            return super().select(batch, proposal)
        acceptance, depths = self.predict(batch, proposal), batch.plan.depths
        allowed = self._siblings.allowed(batch, proposal.modelled)
        terms = self.terms(batch, proposal, depths.sum() + allowed.sum())
        return self._siblings.select(acceptance, depths, allowed, *terms)

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        plan, controller = batch.plan, self.controller
        if batch.depth:
            self._siblings.learn(verdict, self._modelled)
            records = {self._by_draft: controller.unscored, self.predictor: controller.scored}
            for predictor, rows, chances in self._predictions:
                cells = verdict.observed & rows[:, None]
                predictor.learn(self._signals, batch.greedy, cells, verdict.matched)
                if recent := records.get(predictor):
                    recent.add(chances[cells], verdict.matched[cells])

        seconds = self._lap()
        due = batch.depth or controller.steps % _PLAIN_STEPS == 0
        if due and not (plan.overlapped or plan.follow.any()):
            if batch.depth:
                self.costs.observe_helpers(*self._helped)
            self.costs.observe_target(Work.of(plan), seconds, int(verdict.verified.sum()))
        controller.tick()

    def _lap(self) -> float:
        """Seconds since the last call, or since the helpers began."""
        began, self._began = self._began, self._clock()
        self.planner.earn(self._began - began)
        return self._began - began
