"""Wrappers that watch a policy or a runtime during a run, and leave the sums until after it."""

from typing import cast

import numpy as np
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.drafters.companion import COMPANION_SIGNALS
from sv_backend.policies.base import Policy, Selection
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runner.streams import Stopwatch
from sv_backend.runtimes.base import Runtime, SupportsTreeMask
from sv_backend.sampling.verification import Verdict

_S_AND_A = [len(DRAFT_SIGNALS) + COMPANION_SIGNALS.index(name) for name in ("s", "a")]
_USUAL_LAG = 2  # tokens that a helper may be behind by while it decodes


class WatchedPolicy:
    def __init__(self, policy: Policy) -> None:
        self.depths, self.propose, self._policy = policy.depths, policy.propose, policy
        self._chosen: tuple[np.ndarray, Tensor] | None = None
        self._judged: list[tuple[np.ndarray, Tensor, Verdict]] = []

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        selection = self._policy.select(batch, proposal)
        if selection.predicted is not None:
            self._chosen = selection.predicted, proposal.signals
        return selection

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        self._policy.learn(batch, verdict)
        if self._chosen:
            self._judged.append((*self._chosen, verdict))
        self._chosen = None

    def take(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """A run's `predictions` and `agreements`."""
        predictions, agreements = [], []
        while self._judged:
            predicted, signals, verdict = self._judged.pop()
            cells, hits = verdict.observed, verdict.matched[verdict.observed]
            predictions.append(np.column_stack([hits, predicted[cells]]))
            if signals.shape[2] > len(DRAFT_SIGNALS):
                s_and_a = signals.cpu().numpy()[cells][:, _S_AND_A]
                agreements.append(np.column_stack([hits, s_and_a]))
        return predictions, agreements


class WatchedRuntime:
    """Times prefill: the share of each pass that reads a prompt or a helper's backlog."""

    def __init__(self, runtime: Runtime) -> None:
        self.info, self.device, self._runtime = runtime.info, runtime.device, runtime
        self._passes: list[tuple[Stopwatch, float]] = []
        if runtime.info.max_tree_nodes:
            self.copy_kv = cast(SupportsTreeMask, runtime).copy_kv

    def allocate(self, blocks: int) -> None:
        self._runtime.allocate(blocks)

    def forward(self, batch: Batch) -> Tensor:
        if len(batch.tokens) - len(batch.logit_rows) <= _USUAL_LAG:
            return self._runtime.forward(batch)
        scored = np.bincount(batch.layout[0][batch.logit_rows], minlength=len(batch.counts))
        reading = batch.counts[batch.counts - scored > _USUAL_LAG].sum()
        self._passes.append((stopwatch := Stopwatch(self.device), reading / len(batch.tokens)))
        with stopwatch.running():
            return self._runtime.forward(batch)

    def take_seconds(self) -> float:
        passes, self._passes = self._passes, []
        for stopwatch, _ in passes:
            stopwatch.collect()
        return float(sum(stopwatch.seconds * share for stopwatch, share in passes))
