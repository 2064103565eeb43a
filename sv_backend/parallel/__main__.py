"""A worker process that rank 0 has started. Arguments: the store's file, world size and rank."""

import os
import signal
import sys
import threading

from sv_backend.system.terminal import guard_diagnostics


def _end_with_parent() -> None:
    os.read(0, 1)  # returns at EOF: rank 0 holds the pipe's other end, and never writes
    os._exit(0)


def main() -> None:
    guard_diagnostics()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from torch.distributed import FileStore

    from sv_backend.parallel.rank_info import RankInfo
    from sv_backend.parallel.worker_loop import run_worker

    size, rank = map(int, sys.argv[2:])
    run_worker(FileStore(sys.argv[1]), RankInfo(rank, size, rank, size))


main()
