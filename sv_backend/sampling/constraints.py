"""The rarer per-request rules: token biases, banned phrases and grammars.

Unlike the rest of sampling these run request by request, and need the draft tokens on the host.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from torch import Tensor

from sv_backend.round import Rows


class Guide:
    """A grammar's masks along the output, and along a draft that may be taken back."""

    def __init__(self, matcher: Any, vocab_size: int) -> None:
        self._pristine = matcher  # shared between requests, and only ever copied
        self._matcher: Any = None
        self._vocab_size = vocab_size
        self._settled = 0  # output tokens consumed
        self._ahead: tuple[int, ...] = ()  # draft tokens consumed after those
        self._masks: dict[tuple[int, ...], bytes | None] = {}  # all three models ask the same

    def fork(self) -> "Guide":
        return Guide(self._pristine, self._vocab_size)

    def allowed(self, output: list[int], drafts: tuple[int, ...]) -> np.ndarray:
        """[V] bool. Nothing is allowed after a token that the grammar refuses or ends with."""
        if self._matcher is None or len(output) > self._settled:
            self._settle(output)
        if drafts not in self._masks:
            self._masks[drafts] = self._compute(output, drafts)
        if (mask := self._masks[drafts]) is None:
            return np.zeros(self._vocab_size, bool)
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        return bits[: self._vocab_size].view(bool)

    def _settle(self, output: list[int]) -> None:
        self._rewind(output, 0)
        self._matcher.consume_tokens(output[self._settled :])
        self._settled, self._masks = len(output), {}

    def _rewind(self, output: list[int], keep: int) -> None:
        if extra := len(self._ahead) - keep:
            self._matcher.rollback(extra)
        self._ahead = self._ahead[:keep]
        # An error is for good, and one met along a draft must not fail the request.
        if self._matcher is None or self._matcher.is_error():
            self._matcher, self._ahead = self._pristine.deep_copy(), ()
            self._matcher.consume_tokens(output[: self._settled])

    def _compute(self, output: list[int], drafts: tuple[int, ...]) -> bytes | None:
        self._rewind(output, len(self._ahead) if drafts[: len(self._ahead)] == self._ahead else 0)
        for token in drafts[len(self._ahead) :]:
            if self._matcher.is_stopped() or not self._matcher.consume_token(token):
                return None
            self._ahead += (token,)
        mask: bytes = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else mask


class Constraints:
    def __init__(
        self,
        vocab_size: int,
        bias: Mapping[int, float],
        banned: Sequence[Sequence[int]],
        guide: Guide | None,
        stop_ids: frozenset[int],
    ) -> None:
        self._vocab_size = vocab_size
        self._bias = list(bias), np.array(list(bias.values()), np.float32)
        self._banned = [(list(phrase[:-1]), phrase[-1]) for phrase in banned]
        self._reach = max((len(start) for start, _ in self._banned), default=0)
        self._guide = guide
        self._stop_ids = stop_ids

    def fork(self) -> "Constraints":
        """The same rules, for another sequence."""
        twin = copy(self)
        twin._guide = self._guide and self._guide.fork()
        return twin

    def offsets(self, output: list[int], drafts: tuple[int, ...], may_stop: bool) -> np.ndarray:
        """[V] to add to the logits of the position after `output` and `drafts`."""
        row = np.zeros(self._vocab_size, np.float32)
        if not self._stop_ids.isdisjoint(drafts):  # the request would have ended by now
            return row
        row[self._bias[0]] = self._bias[1]
        tail = [*output[max(len(output) - self._reach, 0) :], *drafts]
        row[
            [last for start, last in self._banned if tail[len(tail) - len(start) :] == start]
        ] = -np.inf
        if self._guide:
            row[~self._guide.allowed(output, drafts)] = -np.inf
        if not may_stop:
            stops = list(self._stop_ids)
            # A grammar that has nothing more to say ends the output, `min_tokens` or not.
            if np.isfinite(row).sum() > np.isfinite(row[stops]).sum():
                row[stops] = -np.inf
        return row


def constrain(logits: Tensor, rows: Rows) -> None:
    if not len(which := np.flatnonzero(rows.params["constrained"])):
        return
    rows, round, offsets = rows[which], rows.round, []
    drafts, may_stop = round.drafts.tolist(), rows.positions >= rows.params["min_length"]
    for row, slot in enumerate(rows.slots):
        request = round.table.requests[slot]
        assert request.constraints
        before = tuple(drafts[rows.owners[row]][: rows.offsets[row]])
        offsets.append(request.constraints.offsets(request.output, before, may_stop[row]))
    logits.index_add_(0, round.upload(which), round.upload(np.stack(offsets)))
