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
        self._cache = cache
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
        self._cache.allocate(blocks)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        _, positions = batch.layout
        output = self._model(
            input_ids=batch.tokens[None],
            position_ids=torch.from_numpy(positions).to(self.device)[None],
            logits_to_keep=torch.from_numpy(batch.logit_rows).to(self.device),
            use_cache=False,
            attend=self._cache.bind(batch),
        )
        logits: Tensor = output.logits[0].float()
        return logits
