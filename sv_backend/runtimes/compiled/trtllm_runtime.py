"""The runtime of a TensorRT-LLM engine, driven at the tensor level over our own paged cache.

Tensors whose names start with `host_` are read by its attention plugin on the CPU, at launch.
"""

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch
from sv_backend.formats.manifest import BuiltModel, Limits
from sv_backend.runtimes.base import RuntimeInfo
from sv_backend.runtimes.compiled.session import Session


class TrtLlmRuntime:
    def __init__(self, session: Session, model: BuiltModel, limits: Limits) -> None:
        self._session = session
        self._model = model
        self._limits = limits
        self._table_width = -(-model.max_len // model.block_size)
        self.device = session.device
        self.info = RuntimeInfo(
            vocab_size=model.vocab_size,
            max_len=model.max_len,
            max_tokens=limits.max_tokens,
            block_size=model.block_size,
            block_bytes=model.block_bytes,
            workspace_bytes=0,  # taken when the engine loads
        )

    def allocate(self, blocks: int) -> None:
        m = self._model
        shape = blocks, m.layers, 2, m.kv_heads, m.block_size, m.head_size
        self._pool = torch.zeros(shape, dtype=getattr(torch, m.dtype), device=self.device)
        # There is one beam, so only the shape is read: it gives a request's capacity.
        beams = self._limits.max_batch_size, 1, m.max_len
        self._beams = torch.zeros(beams, dtype=torch.int32, device=self.device)
        self._constants = {
            "host_kv_cache_pool_pointers": torch.tensor([[self._pool.data_ptr(), 0]]),
            "host_kv_cache_pool_mapping": _host([(0, layer) for layer in range(m.layers)]),
            "host_max_attention_window_sizes": _host([m.max_len] * m.layers),
            "host_sink_token_length": _host([0]),
            # On: multi-block decoding, and float32 accumulation over prompts. The rest is unused.
            "host_runtime_perf_knobs": torch.tensor([1, 1] + [-1] * 14),
            "host_context_progress": torch.tensor([0]),  # a null pointer
        }

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        most = self._limits.max_decode_tokens  # the engine's bound on rows of logits
        if len(batch.logit_rows) > most:
            return torch.cat([self._run(part) for part in batch.split(most)])
        return self._run(batch)

    def _run(self, batch: Batch) -> Tensor:
        starts, counts = batch.starts, batch.counts
        ends = starts + counts
        # Any append is a chunk of "context". "Generation" has faster kernels, but takes exactly
        # one token after a non-empty cache, and such requests must come last.
        generating = np.logical_and.accumulate(((counts == 1) & (starts > 0))[::-1])[::-1]
        context_lengths = np.where(generating, starts, counts)

        # Offsets count one layer's keys or values of one block; the plugin adds the layer's.
        offsets = np.zeros((1, len(starts), 2, self._table_width), np.int32)
        blocks = batch.blocks[:, None, : self._table_width]
        offsets[0, :, :, : blocks.shape[2]] = 2 * self._model.layers * blocks + [[0], [1]]

        wanted = len(batch.logit_rows)
        inputs = self._session.upload(
            {
                "position_ids": batch.layout[1],
                "last_token_ids": batch.logit_rows + 1 if wanted else np.ones(1),  # from 1
                "context_lengths": context_lengths,
                "sequence_length": ends,
                "kv_cache_block_offsets": offsets,
            }
        )
        inputs |= self._constants | {
            "input_ids": batch.tokens.int(),
            "cache_indirection": self._beams[: len(starts)],
            "host_request_types": _host(generating),
            "host_context_lengths": _host(context_lengths),
            "host_past_key_value_lengths": _host(np.where(generating, starts, ends)),
            "host_kv_cache_block_offsets": _host(offsets),
        }
        shape = max(wanted, 1), self.info.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        self._session.run(inputs, {"logits": logits})
        return logits[:wanted]


def _host(values: object) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.int32))
