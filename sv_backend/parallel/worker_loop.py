"""The life of every rank but the first: obey until rank 0 closes the group or a rank is lost."""

import logging
import os
import sys
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from sv_backend.errors import SVError
from sv_backend.parallel.group import Group, LostRankError
from sv_backend.parallel.rank_info import Place, under_torchrun
from sv_backend.parallel.worker import Rank
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)

# Keys in the store, which outlives the collectives.
ARRIVED, CLOSED, FAULT = "arrived", "closed", "fault"
BYSTANDER = 3  # the exit status of a rank that has lost another


def torchrun_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore("sv", store)


def work_unless_first(place: Place) -> None:
    """torchrun runs one program on every rank. Only rank 0 goes on with it."""
    if place.rank:
        work(torchrun_store(), place)


def work(store: dist.Store, place: Place) -> NoReturn:
    def leave() -> NoReturn:
        with suppress(RuntimeError):  # the store may have gone with rank 0's host
            if store.check([CLOSED]):
                _exit(0)
        if under_torchrun():
            log.error("Rank %d has lost another rank, and stops.", place.rank)
        _exit(BYSTANDER)

    try:
        store.add(ARRIVED, 1)
        group = Group(store, place)
        group.watch(leave)
        group.authenticate()
        rank = Rank(group)
        while True:
            command, arguments = group.deal([])
            group.collect(rank.execute(command, arguments))
    except LostRankError:
        leave()
    except BaseException as error:
        if not (ours := isinstance(error, SVError)) or under_torchrun():
            log.error("Rank %d: %s", place.rank, error if ours else describe(error))
        cause = str(error).rstrip(".") if ours else type(error).__name__
        with suppress(RuntimeError):
            store.set(FAULT, f"Rank {place.rank} failed ({cause})")
        _exit(1)


def _exit(status: int) -> NoReturn:
    """At once: another thread may be inside a collective that will never end."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
