"""Records the helpers' signals and the target's verdict at every position of its text.

Each step drafts one level and verifies none of it. The target's own row still judges those tokens,
so no position is trimmed away, and the target does only the work of plain decoding.
"""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Self, cast

import numpy as np
import torch

from sv_backend.calibration.corpus import run_to_completion
from sv_backend.config import Role, Settings
from sv_backend.drafters.base import Proposal
from sv_backend.drafters.companion import Companion
from sv_backend.drafters.signals import COMPANION_SIGNALS, DRAFT_SIGNALS
from sv_backend.formats.trace import Trace
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.policies.estimator import Estimator
from sv_backend.policies.fixed import FixedLength
from sv_backend.request import Request
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runtimes.base import Runtime
from sv_backend.sampling.verification import Verdict
from sv_backend.startup.assembly import ACCEPTANCE, Overrides, assemble
from sv_backend.startup.loading import Loaded

Columns = dict[str, np.ndarray]  # by signal

_LARGEST = 99  # a margin is infinite where filters leave one token
_WIDTH = 8

Seen = list[tuple[np.ndarray, np.ndarray]]  # at each position: matched [K], and signals [K, S]


@dataclass(frozen=True)
class Recording:
    """Each request's positions in the order of its text, with the draft's best K tokens at each."""

    requests: np.ndarray  # [N] whose position it is
    hits: np.ndarray  # [N, K] the token was the target's
    signals: np.ndarray  # [N, K, S] the draft's, then each companion's; NaN where there is no token

    @classmethod
    def of(cls, seen: list[Seen], companions: int) -> Self:
        requests = np.repeat(np.arange(len(seen)), [len(each) for each in seen])
        hits = np.zeros((len(requests), _WIDTH), bool)
        count = len(DRAFT_SIGNALS) + companions * len(COMPANION_SIGNALS)
        signals = np.full((*hits.shape, count), np.nan)
        for index, (matched, own) in enumerate(chain(*seen)):
            hits[index, : len(own)], signals[index, : len(own)] = matched, own
        sound = ~np.isnan(signals[:, 0]).any(1)
        return cls(requests[sound], hits[sound], signals[sound].clip(-_LARGEST, _LARGEST))

    def columns(self, companion: int | None = None) -> Columns:
        """[N, K] by signal: the draft's, or those of one companion."""
        if companion is None:
            return {name: self.signals[:, :, i] for i, name in enumerate(DRAFT_SIGNALS)}
        first = len(DRAFT_SIGNALS) + companion * len(COMPANION_SIGNALS)
        return {name: self.signals[:, :, i] for i, name in enumerate(COMPANION_SIGNALS, first)}

    # The same for the draft's first choice alone.
    @property
    def matched(self) -> np.ndarray:
        return self.hits[:, 0]

    @property
    def draft(self) -> Columns:
        return _first(self.columns())

    @property
    def companions(self) -> list[Columns]:
        count = (self.signals.shape[2] - len(DRAFT_SIGNALS)) // len(COMPANION_SIGNALS)
        return [_first(self.columns(companion)) for companion in range(count)]

    def trace(self, source: str, companion: int | None) -> Trace:
        by_draft = self._predictions(self.columns())
        by_both = self._predictions(self.columns() | self.columns(companion))
        ranks = np.where(self.hits.any(1), self.hits.argmax(1), _WIDTH)
        return Trace(source, by_draft, by_both, ranks)

    def _predictions(self, columns: Columns) -> np.ndarray:
        estimator, features = Estimator(tuple(columns)), Estimator.features(columns)
        sound = np.isfinite(features).all(2)
        estimator.fit(features[sound], self.hits[sound])
        return estimator.predict(features)


def _first(columns: Columns) -> Columns:
    return {name: values[:, 0] for name, values in columns.items()}


class _Recorder(FixedLength):
    def __init__(
        self, context: PolicyContext, extra: list[Companion], seen: dict[Request, Seen]
    ) -> None:
        super().__init__(replace(context, depth=1))
        self.max_len = min([self.max_len, *(one.runner.runtime.info.max_len for one in extra)])
        # No model reads a node of a single level, so this needs no tree masks.
        self.width = 1 if context.reads_draft_probs else min(_WIDTH, context.vocab_size)
        self._companions = [context.companion, *extra] if context.companion else []
        self._seen = seen

    def propose(self, batch: SpecBatch) -> Proposal:
        proposal = self.context.proposal(batch, scored=True)
        assert self.context.drafter
        self.context.drafter.prefill_prompts(batch)
        if not batch.layout.depth:
            return proposal
        self.context.drafter.propose(batch, proposal)
        scores = [one.score(batch, proposal, batch.plan.depths > 0) for one in self._companions]
        return replace(proposal, signals=torch.cat([proposal.signals, *scores], 2))

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        return replace(Selection.of_chains(batch, 0), signals=proposal.signals.cpu().numpy())

    def learn(self, batch: SpecBatch, selection: Selection, verdict: Verdict) -> None:
        assert selection.signals is not None
        for index in np.flatnonzero(verdict.observed.any(1)):
            children = index, slice(1, 1 + batch.plan.widths[index])
            request = batch.table.requests[batch.plan.slots[index]]
            self._seen[request].append((verdict.matched[children], selection.signals[children]))


def record(
    settings: Settings, loaded: Loaded, extra: list[Runtime], requests: list[Request]
) -> Recording:
    """`extra` are further companions, which score the same drafts as the loaded one."""
    vocab_size = loaded.runtimes["target"].info.vocab_size
    models = [ModelRunner(r, cast(Role, f"extra {n}"), vocab_size) for n, r in enumerate(extra)]
    companions = [Companion(model, ACCEPTANCE[settings.acceptance]()) for model in models]
    seen: dict[Request, Seen] = {request: [] for request in requests}
    overrides = Overrides(policy=lambda context: _Recorder(context, companions, seen))
    engine = assemble(settings.replace(overlap="off"), loaded, overrides)
    table = engine.scheduler.table
    for model in models:  # each keeps its own count of cached positions, as the three roles do
        table.cached[model.role] = np.zeros_like(table.lengths)
    for _ in run_to_completion(engine, requests):
        pass
    return Recording.of(list(seen.values()), len(extra) + ("companion" in settings.roles))
