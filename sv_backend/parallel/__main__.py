"""A rank that rank 0 has started. Its arguments: the store's file, the size, and its rank."""

import os
import signal
import sys
import threading

from sv_backend.system.terminal import guard_diagnostics


def _end_with_parent() -> None:
    os.read(0, 1)  # rank 0 holds the other end, and never writes
    os._exit(0)


def main() -> None:
    guard_diagnostics()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for rank 0
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from torch.distributed import FileStore

    from sv_backend.parallel.rank_info import Place
    from sv_backend.parallel.worker_loop import work

    size, rank = map(int, sys.argv[2:])
    work(FileStore(sys.argv[1]), Place(rank, size, rank, size))


main()
