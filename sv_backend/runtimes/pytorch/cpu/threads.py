"""Runs Numba's kernels on PyTorch's own threads.

Both use GNU OpenMP, so with equal team sizes they share one pool. Two pools would spin against
each other, and a team that changes size is torn down and rebuilt on every call.
"""

import numba
import torch

numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]


def share_threads() -> int:
    """Match Numba's team to PyTorch's on the calling thread, and return its size."""
    count: int = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(count)
    if torch.get_num_threads() != count:  # Numba's first launch resets OpenMP's default
        torch.set_num_threads(count)
    return count
