"""How far each kind of model has read its requests, and so where its next pass starts."""

import numpy as np

from sv_backend.config import Role
from sv_backend.formats.manifest import Kind
from sv_backend.scheduling.slots import SlotTable


class Progress:
    """A model on its own reads every token once."""

    follows = True  # it can read a prompt's chunk in the same step as the target

    def __init__(self, role: Role) -> None:
        self._role = role

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return table.backlog(self._role, slots)

    def resume(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return table.resume(self._role, slots, ends)

    def advance(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> None:
        table.cached[self._role][slots] = ends


class ExitProgress(Progress):
    """An early exit has whatever the target has read. The target writes its cells again."""

    follows = False

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return np.zeros_like(slots)

    def resume(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        starts: np.ndarray = np.maximum(*(table.cached[r][slots] for r in ("target", self._role)))
        return starts


class HeadProgress(Progress):
    """An EAGLE-3 head reads a draft token on its own guess at a feature. That cell serves the
    rest of the draft, but never counts as cached: if accepted, the token is read again."""

    follows = False  # the chunk's features are not made yet

    def resume(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.where(ends > table.lengths[slots], ends - 1, super().resume(table, slots, ends))

    def advance(self, table: SlotTable, slots: np.ndarray, ends: np.ndarray) -> None:
        super().advance(table, slots, np.minimum(ends, table.lengths[slots]))


PROGRESS: dict[Kind, type[Progress]] = {
    "model": Progress,
    "exit": ExitProgress,
    "head": HeadProgress,
}
