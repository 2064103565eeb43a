"""The main loop of every rank but 0: run commands until the group closes or a rank is lost."""

import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from sv_backend.errors import SVError
from sv_backend.parallel.group import Group, LostRankError
from sv_backend.parallel.rank_info import RankInfo, under_torchrun
from sv_backend.parallel.worker import Worker
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)

# Keys in the store, which outlives the collectives.
ARRIVED, CLOSED, FAULT = "arrived", "closed", "fault"
PEER_LOST = 3  # the exit status of a rank that has lost another


def torchrun_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore("sv", store)


def run_worker_unless_rank_0(rank_info: RankInfo) -> None:
    """torchrun runs one program on every rank. Only rank 0 goes on with it."""
    if rank_info.rank:
        run_worker(torchrun_store(), rank_info)


def run_worker(store: dist.Store, rank_info: RankInfo) -> NoReturn:
    def leave() -> NoReturn:
        with suppress(RuntimeError):  # the store may have gone with rank 0's host
            if store.check([CLOSED]):
                _exit(0)
        if under_torchrun():
            log.error("Rank %d has lost another rank, and stops.", rank_info.rank)
        _exit(PEER_LOST)

    try:
        store.add(ARRIVED, 1)
        group = Group(store, rank_info)
        group.start_heartbeat(leave)
        group.authenticate()
        worker = Worker(group)
        while True:
            command, arguments = group.scatter_object([])
            group.gather_object(worker.execute(command, arguments))
    except LostRankError:
        leave()
    except BaseException as error:
        if not (ours := isinstance(error, SVError)) or under_torchrun():
            log.error("Rank %d: %s", rank_info.rank, error if ours else describe(error))
        cause = str(error).rstrip(".") if ours else type(error).__name__
        with suppress(RuntimeError):
            store.set(FAULT, f"Rank {rank_info.rank} failed ({cause})")
        _exit(1)


def _exit(status: int) -> NoReturn:
    """Skips Python's shutdown, which would wait for a thread that hangs in a collective."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
