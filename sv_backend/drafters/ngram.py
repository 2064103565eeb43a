"""Drafts with no model: finds the text's ending earlier in the text, and repeats what followed."""

import numpy as np

from sv_backend.drafters.base import Proposal, Review
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.acceptance import Acceptance, Coupled
from sv_backend.scheduling.slots import SlotTable

_LONGEST_MATCH = 12
_REACH = 8192  # tokens looked back over, which bounds the time of a step


class NgramDrafter:
    def __init__(self, vocab_size: int, acceptance: Acceptance) -> None:
        self._vocab_size = vocab_size
        self._acceptance = acceptance

    def backlog(self, table: SlotTable, slots: np.ndarray) -> np.ndarray:
        return np.zeros_like(slots)

    def follow(self, batch: SpecBatch) -> None:
        pass

    def propose(self, batch: SpecBatch, review: Review | None = None) -> Proposal:
        proposal = Proposal.blank(batch, self._vocab_size)
        self.write(batch, proposal)
        return proposal

    def write(self, batch: SpecBatch, proposal: Proposal) -> None:
        """Fill in the cells of the requests that draft in this round."""
        plan, drafting = batch.plan, batch.plan.depths > 0
        matched, sources = np.zeros((2, len(drafting)), np.int64)
        matched[drafting], sources[drafting] = search(batch.table, plan.slots[drafting])
        batch.shorten(batch.depth * (matched > 0))

        rows = batch.rows(plan.depths)
        # A copy that runs into its own output goes round again.
        period = (plan.lengths - sources)[rows.req_indices]
        known = batch.table.tokens[rows.slots, sources[rows.req_indices] + rows.offsets % period]
        batch.drafts[rows.cells] = tokens = batch.upload(known.astype(np.int64))
        if not isinstance(self._acceptance, Coupled):  # which never reads them
            proposal.probs[rows.cells] = proposal.probs.new_zeros(())
            proposal.probs[(*rows.cells, tokens)] = proposal.probs.new_ones(())
        proposal.signals[rows.cells] = batch.upload(
            signals(matched[rows.req_indices] + rows.offsets)
        )


def search(table: SlotTable, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each request's longest, then latest, match: its length, and the position that follows it."""
    matched, sources = np.zeros((2, len(slots)), np.int64)
    lengths, found = table.lengths[slots], [np.zeros(0, np.int64)]
    for slot, length in zip(slots.tolist(), lengths.tolist(), strict=True):
        text, low = table.tokens[slot], max(length - _REACH, 0)
        found.append(low + 1 + np.flatnonzero(text[low : length - 1] == text[length - 1]))
    req_indices = np.repeat(np.arange(len(slots)), [len(ends) for ends in found[1:]])
    ends = np.concatenate(found)
    for size in range(1, _LONGEST_MATCH + 1):
        if not len(ends):
            break
        matched[req_indices], sources[req_indices] = (
            size,
            ends,
        )  # of repeated owners the last is kept
        earlier, rows = ends - size - 1, slots[req_indices]
        same = table.tokens[rows, earlier] == table.tokens[rows, lengths[req_indices] - size - 1]
        req_indices, ends = req_indices[keep := same & (earlier >= 0)], ends[keep]
    return matched, sources


def signals(matched: np.ndarray) -> np.ndarray:
    """A match's length, dressed as the DRAFT_SIGNALS of a model that is about as often right."""
    odds = np.maximum(matched, 1) / 3
    chance = odds / (1 + odds)
    return np.stack([chance, -np.log(chance), chance, odds / 2], -1, dtype=np.float32)
