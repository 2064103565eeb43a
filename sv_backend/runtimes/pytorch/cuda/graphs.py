"""CUDA graph capture, for one model."""

from collections.abc import Callable

import torch


def token_buckets(limit: int) -> tuple[int, ...]:
    """The pass sizes that get a graph. Other passes are padded up to the next."""
    sizes = 1, 2, 4, 8, 16, 24, 32, 48, *range(64, 256, 32), *range(256, limit, 64)
    return (*(size for size in sizes if size < limit), limit)


class Capturer:
    """A model's graphs share one memory pool, so only one of them may be running at a time."""

    def __init__(self, device: torch.device) -> None:
        # A stream of its own: cuBLAS keeps a workspace per stream, a graph remembers its address,
        # and the graphs of two models may be replayed at once.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool = torch.cuda.graph_pool_handle() if self._stream else None

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """`run` must read and write only buffers that stay put. Off a GPU it is returned as is."""
        if self._stream is None:
            return run
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # compiles kernels and sets up workspaces, which capture cannot
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            run()
        return graph.replay
