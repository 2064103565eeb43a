"""A transformers model driven on packed tokens: one sequence, with explicit positions."""

from typing import Any, Protocol

from torch import Tensor

from sv_backend.runtimes.base import Spec
from sv_backend.runtimes.pytorch import attention


class Pages(Protocol):
    block_size: int
    block_bytes: int


class PackedModel:
    def __init__(self, model: Any) -> None:
        attention.install(model)
        self._model = model

    def spec(self, cache: Pages, max_len: int, max_tokens: int) -> Spec:
        config = self._model.config
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        return Spec(
            vocab_size=config.vocab_size,
            max_len=max_len,
            max_tokens=max_tokens,
            block_size=cache.block_size,
            block_bytes=cache.block_bytes,
            workspace_bytes=4 * max_tokens * (4 * inner + 8 * config.hidden_size),
        )

    def __call__(
        self, ids: Tensor, positions: Tensor, rows: Tensor, attend: attention.Attend
    ) -> Tensor:
        """Logits [R, V] at `rows`, in the model's dtype."""
        output = self._model(
            input_ids=ids[None],
            position_ids=positions[None],
            logits_to_keep=rows,
            use_cache=False,
            attend=attend,
        )
        logits: Tensor = output.logits[0]
        return logits
