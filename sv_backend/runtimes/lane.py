"""The helpers' own CUDA stream, on which they can work while the target verifies."""

from contextlib import AbstractContextManager, nullcontext

import torch


class Lane:
    """Each model only ever runs on one stream, so its cache needs no further ordering.

    On a CPU there is no second stream, and the work simply runs in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)  # short kernels go first
            self._stream.wait_stream(torch.cuda.current_stream(device))  # which loaded the models

    def enter(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def join(self) -> None:
        """Order the caller's stream after what the lane has been given. The host does not wait."""
        if self._stream:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
