"""Records the helpers' signals and the target's verdict at every position of its text.

Each step drafts one token and verifies none. The target's own row still judges that token, so no
position is trimmed away, and the target does only the work of plain decoding.
"""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch

from sv_backend.calibration.corpus import run_to_completion
from sv_backend.config import Role, Settings
from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.drafters.companion import COMPANION_SIGNALS, Companion
from sv_backend.policies.base import PolicyContext, Selection
from sv_backend.policies.fixed import FixedLength
from sv_backend.request import Request
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runtimes.base import Runtime
from sv_backend.sampling.verification import Verdict
from sv_backend.startup.assembly import ACCEPTANCE, Overrides, assemble
from sv_backend.startup.loading import Loaded

Columns = dict[str, np.ndarray]  # by signal, each [N]

_LARGEST = 99  # a lead is infinite where filters leave one token


@dataclass(frozen=True)
class Recording:
    """Each request's positions in the order of its text."""

    requests: np.ndarray  # [N] whose position it is
    matched: np.ndarray  # [N]
    draft: Columns
    companions: list[Columns]

    @classmethod
    def of(cls, seen: list[list[tuple[bool, np.ndarray]]], companions: int) -> Self:
        requests = np.repeat(np.arange(len(seen)), [len(each) for each in seen])
        matched = np.array([hit for each in seen for hit, _ in each], bool)
        width = len(DRAFT_SIGNALS) + companions * len(COMPANION_SIGNALS)
        signals = np.array([row for each in seen for _, row in each], float).reshape(-1, width)
        sound = ~np.isnan(signals).any(1)
        columns = iter(signals[sound].clip(-_LARGEST, _LARGEST).T)
        draft = {name: next(columns) for name in DRAFT_SIGNALS}
        scored = [{name: next(columns) for name in COMPANION_SIGNALS} for _ in range(companions)]
        return cls(requests[sound], matched[sound], draft, scored)


class _Recorder(FixedLength):
    def __init__(
        self,
        context: PolicyContext,
        rivals: list[Companion],
        seen: dict[Request, list[tuple[bool, np.ndarray]]],
    ) -> None:
        super().__init__(replace(context, depth=1))
        self.max_len = min([self.max_len, *(r.model.runtime.info.max_len for r in rivals)])
        self._companions = [context.companion, *rivals] if context.companion else []
        self._seen = seen

    def propose(self, batch: SpecBatch) -> Proposal:
        proposal = super().propose(batch)
        if not batch.plan.depths.any():
            return proposal
        scores = [companion.score(batch, proposal) for companion in self._companions]
        return replace(proposal, signals=torch.cat([proposal.signals, *scores], 2))

    def select(self, batch: SpecBatch, proposal: Proposal) -> Selection:
        self._signals = proposal.signals.cpu().numpy()
        return Selection(0 * batch.plan.depths)

    def learn(self, batch: SpecBatch, verdict: Verdict) -> None:
        for cell in zip(*np.nonzero(verdict.observed), strict=True):
            request = batch.table.requests[batch.plan.slots[cell[0]]]
            self._seen[request].append((verdict.matched[cell], self._signals[cell]))


def record(
    settings: Settings, loaded: Loaded, rivals: list[Runtime], requests: list[Request]
) -> Recording:
    """`rivals` are further companions, which score the same drafts as the loaded one."""
    vocab_size = loaded.runtimes["target"].info.vocab_size
    models = [ModelRunner(r, cast(Role, f"rival {n}"), vocab_size) for n, r in enumerate(rivals)]
    companions = [Companion(model, ACCEPTANCE[settings.acceptance]()) for model in models]
    seen: dict[Request, list[tuple[bool, np.ndarray]]] = {request: [] for request in requests}
    overrides = Overrides(policy=lambda context: _Recorder(context, companions, seen))
    engine = assemble(settings.replace(overlap="off"), loaded, overrides)
    table = engine.scheduler.table
    for model in models:  # each keeps its own count of cached positions, as the three roles do
        table.cached[model.role] = np.zeros_like(table.lengths)
    for _ in run_to_completion(engine, requests):
        pass
    return Recording.of(list(seen.values()), len(rivals) + ("companion" in settings.roles))
