"""Bounds what slow masks cost the other requests. Masks are computed on the engine's thread.

A mask's time beyond an allowance is its guide's debt. A guide in debt sits out steps while other
requests have use for them, and a share of each step's time repays the debts.
"""

from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sv_backend.request import Request

if TYPE_CHECKING:
    from sv_backend.sampling.guide import Guide

_ALLOWANCE = 0.001  # seconds a mask; an ordinary schema's take far less
_CREDIT = 0.02  # seconds that fast masks can save up, for those that build the lexer
_SHARE = 0.25
_STEP_LIMIT = 0.1  # seconds of overrun in a step, or the step's other work if that takes longer
_PATIENCE = 0.01  # seconds that an idle engine waits for a replay, before it looks for new work


@dataclass
class Budget:
    """One step's, for all guides. Once it is exhausted, further masks wait for the next step."""

    limit: float = _STEP_LIMIT
    overrun: float = 0.0

    @property
    def exhausted(self) -> bool:
        return self.overrun > self.limit


@dataclass
class Account:
    """One guide's."""

    budget: Budget = field(default_factory=lambda: Budget(float("inf")))  # until it has an engine
    debt: float = -_CREDIT  # seconds
    waited: int = 0  # steps since its last mask

    def charge(self, seconds: float) -> None:
        self.debt, self.waited = max(self.debt + seconds - _ALLOWANCE, -_CREDIT), 0
        self.budget.overrun += max(seconds - _ALLOWANCE, 0)


class Pacer:
    """Keeps the accounts of an engine's guided requests."""

    def __init__(self) -> None:
        self.guides: dict[Request, Guide] = {}
        self._budget = Budget()
        self._contended = False

    def add(self, request: Request) -> None:
        if request.constraints and (guide := request.constraints.guide):
            self.guides[request], guide.account.budget = guide, self._budget

    def remove(self, request: Request) -> None:
        if guide := self.guides.pop(request, None):
            guide.close()

    def resting(self, running: Collection[Request]) -> set[Request]:
        """Those that sit out the next step. That is all of them only if all are replaying."""
        if not self.guides:
            return set()
        guides = {request: self.guides[request] for request in running if request in self.guides}
        replaying = {request for request, guide in guides.items() if guide.replaying}
        debts = {r: guide.account.debt for r, guide in guides.items() if r not in replaying}
        # A debt that has just been repaid is 0, so slow guides do not give way to one another.
        self._contended = len(guides) < len(running) or any(debt < 0 for debt in debts.values())
        return replaying | {r for r, debt in debts.items() if debt > 0 and self._contended}

    def await_replay(self) -> None:
        replays = [g.replay for g in self.guides.values() if g.replay and g.replaying]
        wait(replays, _PATIENCE, FIRST_COMPLETED)

    def repay(self, running: Collection[Request], seconds: float) -> None:
        """After a step that took this long."""
        if not self.guides and not self._budget.overrun:
            return
        seconds = max(seconds - self._budget.overrun, 0)
        self._budget.limit, self._budget.overrun = max(_STEP_LIMIT, seconds), 0.0
        accounts = (self.guides[request].account for request in running if request in self.guides)
        debtors = [account for account in accounts if account.debt > 0]
        for account in debtors:
            account.waited += 1
            if not self._contended:  # time that no one else wanted does not pile up
                account.debt = min(account.debt, self._budget.limit)
        # Debts are repaid one by one, so that slow masks fall in different steps. Half goes to the
        # smallest, which must not queue behind large ones, and half to the oldest.
        for order in (lambda account: account.debt, lambda account: -account.waited):
            left = seconds * _SHARE / 2
            for account in sorted(debtors, key=order):
                paid = min(account.debt, left)
                account.debt, left = account.debt - paid, left - paid
