"""Records the helpers' signals and the target's verdict at every position of its text.

Each step drafts one token and verifies none. The target's own row still judges that token, so no
position is trimmed away, and the target does only the work of plain decoding.
"""

from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch

from sv_backend.assembly import ACCEPTANCE, Parts, assemble
from sv_backend.calibration.corpus import drain
from sv_backend.config import Role, Settings
from sv_backend.drafters.base import DRAFT_SIGNALS, Proposal
from sv_backend.loading import Loaded
from sv_backend.policies.base import Kit, Selection
from sv_backend.policies.companion import COMPANION_SIGNALS, Companion
from sv_backend.policies.fixed import FixedLength
from sv_backend.request import Request
from sv_backend.round import Round
from sv_backend.runtimes.base import Runtime
from sv_backend.runtimes.model import Model
from sv_backend.sampling.verdict import Verdict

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
        self, kit: Kit, rivals: list[Companion], seen: dict[Request, list[tuple[bool, np.ndarray]]]
    ) -> None:
        super().__init__(replace(kit, depth=1))
        self.max_len = min([self.max_len, *(r.model.runtime.spec.max_len for r in rivals)])
        self._companions = [kit.companion, *rivals] if kit.companion else []
        self._seen = seen

    def propose(self, round: Round) -> Proposal:
        proposal = super().propose(round)
        if not round.plan.depths.any():
            return proposal
        scores = [companion.score(round, proposal) for companion in self._companions]
        return replace(proposal, signals=torch.cat([proposal.signals, *scores], 2))

    def select(self, round: Round, proposal: Proposal) -> Selection:
        self._signals = proposal.signals.cpu().numpy()
        return Selection(0 * round.plan.depths)

    def learn(self, round: Round, verdict: Verdict) -> None:
        for cell in zip(*np.nonzero(verdict.observed), strict=True):
            request = round.table.requests[round.plan.slots[cell[0]]]
            self._seen[request].append((verdict.matched[cell], self._signals[cell]))


def record(
    settings: Settings, loaded: Loaded, rivals: list[Runtime], requests: list[Request]
) -> Recording:
    """`rivals` are further companions, which score the same drafts as the loaded one."""
    vocab_size = loaded.runtimes["target"].spec.vocab_size
    models = [Model(r, cast(Role, f"rival {n}"), vocab_size) for n, r in enumerate(rivals)]
    companions = [Companion(model, ACCEPTANCE[settings.acceptance]()) for model in models]
    seen: dict[Request, list[tuple[bool, np.ndarray]]] = {request: [] for request in requests}
    parts = Parts(policy=lambda kit: _Recorder(kit, companions, seen))
    engine = assemble(settings.replace(overlap="off"), loaded, parts)
    table = engine.scheduler.table
    for model in models:  # each keeps its own count of cached positions, as the three roles do
        table.cached[model.role] = np.zeros_like(table.lengths)
    for _ in drain(engine, requests):
        pass
    return Recording.of(list(seen.values()), len(rivals) + ("companion" in settings.roles))
