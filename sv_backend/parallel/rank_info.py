"""A process's rank and the world size, globally and on its host."""

import os
import socket
from dataclasses import dataclass
from typing import Self

from sv_backend.errors import SetupError

LOOPBACK = "127.0.0.1"


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@dataclass(frozen=True)
class RankInfo:
    rank: int
    world_size: int
    local_rank: int  # among the ranks of this host
    local_world_size: int

    @classmethod
    def from_environment(cls) -> Self:
        """As torchrun sets them."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        return cls(*(int(os.environ[name]) for name in names))

    @classmethod
    def for_world_size(cls, size: int) -> Self:
        """Without torchrun, this process is rank 0 and starts the others itself."""
        rank_info = cls.from_environment() if under_torchrun() else cls(0, size, 0, size)
        if rank_info.world_size != size:
            raise SetupError(
                f"tensor_parallel={size}, but torchrun started {rank_info.world_size} processes; "
                "make --nnodes times --nproc-per-node equal to tensor_parallel."
            )
        return rank_info

    def address(self) -> str:
        """What to listen on. Left alone, gloo would take whatever the host's name resolves to."""
        if self.local_world_size == self.world_size:
            return LOOPBACK
        master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
        family, kind, _, _, remote = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(remote)  # picks the interface, and sends nothing
            return str(route.getsockname()[0])
