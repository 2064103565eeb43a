"""The collectives between ranks: messages on gloo, and tensors on NCCL where there are GPUs.

The process groups are private, so that they never meet the caller's own `torch.distributed`.
They have no time limit, since a rank may idle for days; a pulse tells the slow from the dead.
"""

import ctypes
import hmac
import os
import secrets
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sv_backend.errors import first_line
from sv_backend.parallel import wire
from sv_backend.parallel.rank_info import Place

SILENCE = timedelta(seconds=20)  # after which a rank counts as dead
_PULSE_SECONDS = 0.5
_POLL = timedelta(seconds=0.5)
_JOIN = timedelta(minutes=30)  # under torchrun, other hosts may be slow to start
_NEVER = timedelta(days=3650)
_HEADER = struct.Struct("<Q")  # of a message: its length, since padding follows it


class LostRankError(Exception):
    """A collective failed. The ranks are out of step for good."""


class Group:
    """Every rank makes the same calls in the same order. Rank 0 is the root of all of them."""

    def __init__(self, store: dist.Store, place: Place) -> None:
        self.place = place
        self._store = store
        store.set_timeout(_JOIN)
        self._host = self._gloo("host", _NEVER)
        self._nccl: Any = None
        self._ended = threading.Event()
        self._pulse: threading.Thread | None = None

    def _gloo(self, name: str, timeout: timedelta) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = timeout, 1
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=interface.split(",")[0])]
        else:
            options._devices = [gloo.create_device(hostname=self.place.address())]
        return gloo(dist.PrefixStore(name, self._store), self.place.rank, self.place.size, options)

    def use(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # Abort the communicator on an error, and not the process, which has requests to fail.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
            if self.place.local_size == self.place.size:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            nccl, store = dist.ProcessGroupNCCL, dist.PrefixStore("device", self._store)
            self._nccl = nccl(store, self.place.rank, self.place.size, nccl.Options())

    def watch(self, on_loss: Callable[[], None]) -> None:
        """Start the pulse. `on_loss` runs on its thread if a rank leaves or falls silent."""

        def beat(pulse: Any) -> None:
            try:
                while not self._ended.wait(_PULSE_SECONDS):
                    # With a type of its own: loading a model changes the default for a while.
                    pulse.allreduce([torch.zeros(1, dtype=torch.uint8)]).wait()
            except RuntimeError:
                on_loss()

        # Only the thread holds these sockets: they close when it ends, which tells the others.
        self._pulse = threading.Thread(target=beat, args=[self._gloo("pulse", SILENCE)])
        self._pulse.daemon = True
        self._pulse.start()

    def authenticate(self) -> None:
        """Prove on every connection that both ends can read the store. Call it before any message.

        Gloo takes whoever connects first for a rank, and any local user can reach its sockets.
        """
        rank, peers = self.place.rank, range(self.place.size)
        if not rank:
            self._store.set("key", secrets.token_hex())
        key = self._store.get("key")

        def proof(sender: int, receiver: int) -> bytes:
            return hmac.digest(key, f"{sender} to {receiver}".encode(), "sha256")

        sent = _as_tensor(b"".join(proof(rank, peer) for peer in peers))
        received = torch.empty_like(sent)
        self._run("alltoall_base", sent, received, sent, [], [])
        expected = b"".join(proof(peer, rank) for peer in peers)
        if not hmac.compare_digest(received.numpy().tobytes(), expected):
            raise LostRankError("a process that is not a rank has connected")

    def end(self) -> None:
        """From any thread. A collective that is under way fails."""
        self._ended.set()
        nccl, self._nccl = self._nccl, None
        if nccl:  # an abort may wait for the graphs that hold its kernels, and we must not
            threading.Thread(target=nccl.abort, daemon=True).start()

    def join(self) -> None:
        """Wait for the pulse to end, as it must before the interpreter does."""
        if self._pulse and self._pulse is not threading.current_thread():
            self._pulse.join()

    def add_up(self, tensor: Tensor) -> None:
        """In place, on every rank."""
        self._run("allreduce", tensor, [tensor])

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Each rank's tensor, all of one shape, on rank 0. The others get an empty list."""
        parts = (
            [] if self.place.rank else [torch.empty_like(tensor) for _ in range(self.place.size)]
        )
        self._run("gather", tensor, [parts] if parts else [], [tensor])
        if tensor.is_cuda:  # an aborted kernel leaves rubbish, so it must end before the reply
            torch.cuda.current_stream(tensor.device).synchronize()
        return parts

    def deal(self, messages: list[Any]) -> Any:
        """Each rank's own of rank 0's `messages`."""
        parts = list(map(_encode, messages))
        mine = torch.empty(self._widest(parts), dtype=torch.uint8)
        padded = [[_pad(part, len(mine)) for part in parts]] if parts else []
        self._run("scatter", mine, [mine], padded)
        return _decode(mine)

    def collect(self, message: Any) -> list[Any]:
        """Each rank's message, on rank 0."""
        mine = _encode(message)
        return list(map(_decode, self.gather(_pad(mine, self._widest([mine])))))

    def _widest(self, parts: list[Tensor]) -> int:
        width = torch.tensor([max(map(len, parts), default=0)])
        self._run("allreduce", width, [width], dist.ReduceOp.MAX)
        return int(width)

    def _run(self, name: str, like: Tensor, *arguments: Any) -> None:
        backend = self._nccl if like.is_cuda else self._host
        if self._ended.is_set():
            raise LostRankError
        try:
            work = getattr(backend, name)(*arguments)
            if like.is_cpu:
                self._await(work)
            work.wait()  # raises gloo's error; on NCCL it only orders the stream
        except RuntimeError as error:
            raise LostRankError(first_line(error)) from error

    def _await(self, work: Any) -> None:
        """Gloo cannot abort, and a host that has vanished closes no socket."""
        try:
            while not work.is_completed():
                if self._ended.is_set():
                    raise LostRankError
                with suppress(RuntimeError):
                    work.wait(_POLL)
        except BaseException:  # Ctrl-C included
            # Its destructor would wait for this work, so it must never run.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._host))
            raise


def _encode(message: Any) -> Tensor:
    body = wire.encode(message)
    return _as_tensor(_HEADER.pack(len(body)) + body)


def _decode(padded: Tensor) -> Any:
    data = padded.numpy().data
    (length,) = _HEADER.unpack_from(data)
    return wire.decode(data[_HEADER.size :][:length])


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _pad(data: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(data, (0, width - len(data)))
