"""Runs a transformers model on a packed batch, as one sequence with explicit positions."""

from typing import Any

import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.runtimes.base import Spec
from sv_backend.runtimes.pytorch import attention


class TorchRuntime:
    def __init__(
        self,
        model: Any,
        cache: attention.PagedCache,
        device: torch.device,
        max_len: int,
        max_tokens: int,
    ) -> None:
        model.set_attn_implementation(attention.NAME)
        self._model = model
        self.cache = cache
        self.device = device
        config = model.config
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        self.spec = Spec(
            vocab_size=config.vocab_size,
            max_len=max_len,
            max_tokens=max_tokens,
            block_size=cache.block_size,
            block_bytes=cache.block_bytes,
            workspace_bytes=4 * max_tokens * (4 * inner + 8 * config.hidden_size),
        )

    def allocate(self, blocks: int) -> None:
        self.cache.allocate(blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        return self.compute(*self.inputs(batch), self.cache.bind(batch))

    def inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Token ids [T], positions [T] and logit rows [R], on the device."""
        positions, rows = torch.from_numpy(batch.layout[1]), torch.from_numpy(batch.logit_rows)
        return batch.tokens, positions.to(self.device), rows.to(self.device)

    def compute(
        self, ids: Tensor, positions: Tensor, rows: Tensor, attend: attention.Attend
    ) -> Tensor:
        output = self._model(
            input_ids=ids[None],
            position_ids=positions[None],
            logits_to_keep=rows,
            use_cache=False,
            attend=attend,
        )
        logits: Tensor = output.logits[0].float()
        return logits
