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
from sv_backend.policies.base import Kit, Selection
from sv_backend.policies.costs import Work
from sv_backend.policies.planner import Planner
from sv_backend.policies.siblings import Siblings
from sv_backend.policies.stopping import worth_extending
from sv_backend.policies.trimming import Trimming
from sv_backend.round import Round
from sv_backend.sampling.verdict import Verdict
from sv_backend.scheduling.slots import SlotTable

_PLAIN_STEPS = 4  # of those with no draft, one in this many is timed


@dataclass(frozen=True)
class _Mixed(Proposal):
    modelled: np.ndarray  # [B] drafted by the model; the others by lookup
    scored: np.ndarray  # [B] and scored by the companion
    catching_up: float  # seconds foreseen for the helpers' backlogs


class Auto(Trimming):
    def __init__(self, kit: Kit, clock: Callable[[], float] = time.perf_counter) -> None:
        super().__init__(kit)
        self.max_len = min(n for role, n in kit.max_lens.items() if role != "companion")
        self.planner = Planner(kit, self.costs)
        self.controller = self.planner.controller
        self._by_draft = kit.predictor(DRAFT_SIGNALS)
        self.controller.unscored.add(*self._by_draft.earlier)
        self.controller.scored.add(*self.predictor.earlier)
        self._siblings = Siblings()
        self._clock, self._began = clock, 0.0

    def depths(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return self.planner.depths(table, slots, super().depths(table, slots))

    def propose(self, round: Round) -> Proposal:
        self._began, plan, kit = self._clock(), round.plan, self.kit
        assert kit.drafter
        kit.drafter.follow(round)
        if kit.companion and self.planner.steady.companion_saves:
            kit.companion.follow(round)
        if not round.depth:
            return Proposal.blank(round, 0)

        modelled, scored = self.planner.helpers(round)
        catching_up = self.planner.catching_up(round, modelled, scored)
        if modelled.any():
            part = round.only(modelled)
            review = partial(self._review, part) if kit.may_stop_early else None
            proposal = kit.drafter.propose(part, review)
            round.shorten(np.where(modelled, part.plan.depths, plan.depths))
        else:
            proposal = Proposal.blank(round, kit.vocab_size)
        if plan.depths[~modelled].any():
            kit.lookup.write(round.only(~modelled), proposal)
        proposal = self.score(round.only(scored), proposal)
        return _Mixed(proposal.probs, proposal.signals, modelled, scored, catching_up)

    def _review(self, round: Round, proposal: Proposal, drafted: int) -> None:
        depths, recent = round.plan.depths, self.controller.unscored
        chances = self._by_draft.predict(proposal.signals[:, :drafted].numpy(), round.greedy)
        survival = np.cumprod(chances * (np.arange(drafted) < depths[:, None]), 1)
        load, rate = Work.of(round.plan), self.planner.now.rate
        sample = recent.chances(recent.acceptance)[-64:]
        more = worth_extending(survival, depths > drafted, sample, self.costs, load, rate)
        round.shorten(np.where(more, depths, drafted))

    def predict(self, round: Round, proposal: Proposal) -> np.ndarray:
        assert isinstance(proposal, _Mixed)
        signals = proposal.signals.cpu().numpy()
        self._signals, self._modelled = signals, proposal.modelled
        # The helpers have just ended. Their time depends on the draft, so it waits for `learn`.
        self._helped = self.work(round, proposal), self._lap(), proposal.catching_up
        # Each predictor has signals for some requests. Of several, the last counts.
        sources = {self.planner.by_lookup: ~proposal.modelled, self._by_draft: proposal.modelled}
        self._predictions = []
        chances = np.zeros(signals.shape[:2])
        for predictor, rows in (sources | {self.predictor: proposal.scored}).items():
            if rows.any():
                chances[rows] = predictor.predict(signals[rows], round.greedy[rows])
                self._predictions.append((predictor, rows, chances.copy()))
        return chances

    def work(self, round: Round, proposal: Proposal) -> Work:
        assert isinstance(proposal, _Mixed)
        depths = round.plan.depths
        return Work.of(round.plan).helped(depths * proposal.modelled, depths * proposal.scored)

    def select(self, round: Round, proposal: Proposal) -> Selection:
        assert isinstance(proposal, _Mixed)
        if not self.kit.may_fork:
            return super().select(round, proposal)
        acceptance, depths = self.predict(round, proposal), round.plan.depths
        allowed = self._siblings.allowed(round, proposal.modelled)
        terms = self.terms(round, proposal, depths.sum() + allowed.sum())
        return self._siblings.select(acceptance, depths, allowed, *terms)

    def learn(self, round: Round, verdict: Verdict) -> None:
        plan, controller = round.plan, self.controller
        if round.depth:
            self._siblings.learn(verdict, self._modelled)
            records = {self._by_draft: controller.unscored, self.predictor: controller.scored}
            for predictor, rows, chances in self._predictions:
                cells = verdict.observed & rows[:, None]
                predictor.learn(self._signals, round.greedy, cells, verdict.matched)
                if recent := records.get(predictor):
                    recent.add(chances[cells], verdict.matched[cells])

        seconds = self._lap()
        due = round.depth or controller.steps % _PLAIN_STEPS == 0
        if due and not (plan.overlapped or plan.follow.any()):
            if round.depth:
                self.costs.observe_helpers(*self._helped)
            self.costs.observe_target(Work.of(plan), seconds, int(verdict.verified.sum()))
        controller.tick()

    def _lap(self) -> float:
        """Seconds since the last call, or since the helpers began."""
        began, self._began = self._began, self._clock()
        self.planner.earn(self._began - began)
        return self._began - began
