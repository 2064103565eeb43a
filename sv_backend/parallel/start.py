"""From settings to ranks that have loaded their models."""

import logging
from typing import NamedTuple

import torch

from sv_backend.config import Role, Settings
from sv_backend.errors import EngineStoppedError, SetupError
from sv_backend.models.checkpoint import Checkpoint
from sv_backend.parallel.executor import Executor
from sv_backend.parallel.rank_info import RankInfo
from sv_backend.parallel.shard import check_plan
from sv_backend.parallel.target import ShardedRuntime
from sv_backend.parallel.worker import local_device
from sv_backend.parallel.worker_loop import run_worker_unless_rank_0
from sv_backend.runtimes.base import Runtime
from sv_backend.runtimes.comparison import compare_all, require_matches
from sv_backend.runtimes.pytorch.load import candidate, texts_for
from sv_backend.runtimes.reference import Reference, Texts, compute_dtype, record

log = logging.getLogger(__name__)


class Started(NamedTuple):
    executor: Executor
    runtimes: dict[Role, Runtime]  # the sharded target, and rank 0's own helpers
    blocks: int
    max_len: int


def start(settings: Settings, checkpoints: list[Checkpoint], device: torch.device) -> Started:
    """Under torchrun, only rank 0 returns."""
    # A server's subclass has settings of its own, which the other ranks have no use for.
    settings = Settings(**settings.model_dump(include={*Settings.model_fields}, exclude_unset=True))
    rank_info = RankInfo.for_world_size(settings.tensor_parallel)
    for checkpoint in checkpoints:
        checkpoint.require_whole("A sharded target", "use a separate model, or tensor_parallel=1")
    check_plan(checkpoints[0], rank_info.world_size)
    local_device(device, rank_info)
    run_worker_unless_rank_0(rank_info)

    log.info("Loading the models on %d ranks", rank_info.world_size)
    executor = Executor(rank_info)
    try:
        whole = checkpoints[0]
        texts = texts_for(whole, settings, device)
        reference, dtype = _record(whole, texts, settings.dtype, device)
        executor.run("load", settings, device)
        target = ShardedRuntime(executor, whole.config.vocab_size)
        blocks, max_len = min(executor.run("size_cache", settings, target.info))
        target.allocate(blocks)
        limits = blocks, settings.max_batch_size
        sharded = candidate(whole, target, reference, dtype, whole, texts)
        require_matches(compare_all({"target": sharded}, *limits))
        executor.run("compare_helpers", *limits)
    except BaseException as error:
        executor.close()
        if isinstance(error, EngineStoppedError):
            raise SetupError(f"{executor.ended.result()} during start-up.") from None
        raise
    return Started(executor, executor.worker.runtimes | {"target": target}, blocks, max_len)


def _record(
    target: Checkpoint, texts: Texts, asked: str, device: torch.device
) -> tuple[Reference, torch.dtype]:
    """The whole model stays mapped on the host, and passes through the device layer by layer."""
    stock = target.load("auto")
    dtype = stock.dtype if asked == "auto" else getattr(torch, asked)
    return record(stock, texts, device, dtype=compute_dtype(dtype, device)), dtype
