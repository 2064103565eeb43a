"""A rank's copy of its share of the requests, over which it runs the ordinary helpers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sv_backend.config import Role
from sv_backend.drafters.companion import Companion
from sv_backend.drafters.model import ModelDrafter
from sv_backend.parallel import wire
from sv_backend.parallel.group import Group
from sv_backend.request import Request, SamplingParams
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.runtimes.base import Runtime
from sv_backend.sampling.acceptance import Acceptance, Coupled, Rejection
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable


@dataclass(frozen=True)
class Share:
    """One rank's rows of a round, and what it has yet to hear of those that it works on."""

    role: Role
    plan: Plan
    retaken: np.ndarray  # blocks that have changed hands, so that no helper has filled them
    arrivals: dict[int, Request]  # by slot
    slots: np.ndarray  # [A] of the plan's, those with work for the helper
    tokens: list[list[int]]  # [A] the last of each one's known tokens
    blocks: np.ndarray  # [A, M]
    cached: np.ndarray  # [A] in this helper, after any rollback


class Answer(NamedTuple):
    cached: np.ndarray  # [A]
    signals: np.ndarray | None = None  # [rows of the plan, its depth, signals]
    siblings: np.ndarray | None = None  # [rows of the plan, its depth]
    drafts: np.ndarray | None = None  # the same


def _split_request(request: Request) -> tuple[Any, ...]:
    """A helper reads a request's tokens and numbers. Its salt, stops and guides stay on rank 0."""
    params = vars(request.params).items()
    numbers = {name: value for name, value in params if isinstance(value, int | float | None)}
    return request.prompt, request.output, numbers, request.seed, request.stop_ids


def _build_request(
    prompt: list[int], output: list[int], numbers: dict[str, Any], seed: int, stops: frozenset[int]
) -> Request:
    return Request(prompt, SamplingParams.model_construct(**numbers), seed, stops, output=output)


wire.register(Request, _split_request, _build_request)
wire.register(Plan)
wire.register(Share)
wire.register(Answer)
wire.register(Coupled, lambda rule: ())
wire.register(Rejection, lambda rule: ())


class Mirror:
    def __init__(
        self,
        runtimes: dict[Role, Runtime],
        group: Group,
        acceptance: Acceptance,
        vocab_size: int,
        blocks: int,
        slots: int,
        max_len: int,
    ) -> None:
        target = runtimes["target"]
        self._group, self._device = group, target.device
        self._acceptance, self._vocab_size = acceptance, vocab_size
        self._models = {role: ModelRunner(one, role, vocab_size) for role, one in runtimes.items()}
        self._table = SlotTable(BlockPool(blocks, target.info.block_size), slots, max_len)

    def run(self, job: str, share: Share) -> Answer | None:
        self._hear(share)
        if not len(share.slots):
            return None
        jobs = {"follow": self._follow, "propose": self._propose, "score": self._score}
        results = [tensor.cpu().numpy() for tensor in jobs[job](share)]
        self._models[share.role].stopwatch.collect()
        return Answer(self._table.cached[share.role][share.slots], *results)

    def gather_probs(self, counts: list[int]) -> list[Tensor]:
        """The q of each token that rank i has just drafted, which are `counts[i]`."""
        probs = torch.zeros(max(counts), self._vocab_size, device=self._device)
        if count := counts[self._group.rank]:
            probs[:count] = self._proposal.probs[self._batch.rows(self._batch.plan.depths).cells]
        return self._group.gather(probs)

    def _hear(self, share: Share) -> None:
        table, slots = self._table, share.slots
        for filled in table.pool.filled.values():
            filled[share.retaken] = False
        for slot, request in share.arrivals.items():
            table.fill(slot, request)
        table.lengths[share.plan.slots] = share.plan.lengths
        for slot, tokens in zip(slots, share.tokens, strict=True):
            table.tokens[slot, table.lengths[slot] - len(tokens) : table.lengths[slot]] = tokens
        table.block_counts[slots] = width = share.blocks.shape[1]
        table.blocks[slots, :width] = share.blocks
        table.cached[share.role][slots] = share.cached

    def _follow(self, share: Share) -> list[Tensor]:
        self._models[share.role].follow(SpecBatch(self._table, share.plan, self._device))
        return []

    def _propose(self, share: Share) -> list[Tensor]:
        self._batch = SpecBatch(self._table, share.plan, self._device)
        self._proposal = ModelDrafter(self._models["draft"], self._acceptance).propose(self._batch)
        return [self._proposal.signals, self._batch.siblings, self._batch.drafts]

    def _score(self, share: Share) -> list[Tensor]:
        """The last proposal, whose q has stayed here."""
        self._batch.shorten(share.plan.depths)
        companion = Companion(self._models["companion"], self._acceptance)
        return [companion.score(self._batch, self._proposal), self._batch.siblings]
