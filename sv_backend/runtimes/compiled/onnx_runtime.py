"""The runtime of the exported graph: one contiguous cache row per request."""

from collections.abc import Iterator
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from sv_backend.batch import Batch, TreeMask, ragged
from sv_backend.formats.manifest import BuiltModel, Limits
from sv_backend.limits import MAX_TREE_NODES
from sv_backend.models.attention import ancestor_depths
from sv_backend.runtimes.base import Runtime, RuntimeInfo, lazy_zeros
from sv_backend.runtimes.compiled import onnx_graph
from sv_backend.runtimes.compiled.session import Session, Tensors
from sv_backend.runtimes.device import CHUNK_ELEMENTS, upload


class OnnxRuntime:
    """A block is a whole row. A call binds the span of rows that its requests lie in.

    An early exit has no rows of its own, and uses the first layers of its `target`'s.
    """

    _cache: Tensor
    _written: np.ndarray  # each row is zero from here to its margin

    def __init__(
        self, session: Session, model: BuiltModel, limits: Limits, target: Runtime | None
    ) -> None:
        self._session = session
        self._owner = target if model.kind == "exit" else None
        self._model = model
        self._max_query = limits.max_query
        self._margin_start = onnx_graph.row_capacity(model.max_len, limits)
        self.device = session.device
        self.info = RuntimeInfo(
            vocab_size=model.vocab_size,
            max_len=model.max_len,
            max_tokens=limits.max_tokens,
            block_size=limits.max_model_len,
            block_bytes=model.block_bytes,
            workspace_bytes=0,  # TensorRT's is taken when the engine loads
            kind=model.kind,
            feature_size=model.feature_size,
            feature_dtype=getattr(torch, model.dtype),
            max_tree_nodes=MAX_TREE_NODES if limits.has_trees else 0,
        )
        shape = limits.max_tokens, self.info.max_tree_nodes
        self._no_ancestors = torch.zeros(shape, dtype=torch.int32, device=self.device)

    def allocate(self, blocks: int) -> None:
        m = self._model
        if isinstance(self._owner, OnnxRuntime):
            self._cache, self._written = self._owner._cache, self._owner._written
        else:
            shape = 2 * m.layers, blocks, m.kv_heads, m.block_size, m.head_size
            self._cache = lazy_zeros(shape, getattr(torch, m.dtype), self.device)
            self._written = np.zeros(blocks, np.int64)
        self._span = lru_cache(64)(partial(_span, self._cache[: 2 * m.layers]))

    @torch.inference_mode()
    def copy_kv(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """A copy to position 0 starts a new request, so it clears the row as `forward` does."""
        size = self.info.block_size
        rows, positions = np.divmod(targets, size)
        index = upload(np.stack([*np.divmod(sources, size), rows, positions]), self.device)
        elements = max(len(sources), 1) * self._model.kv_heads * self._model.head_size
        at_once = max(CHUNK_ELEMENTS[self.device.type] // elements, 1)
        for caches in self._cache[: 2 * self._model.layers].split(at_once):
            moved = caches[:, index[0], :, index[1]]
            for row in rows[positions == 0].tolist():
                caches[:, row, :, : self._written[row]] = 0
            caches[:, index[2], :, index[3]] = moved
        np.maximum.at(self._written, rows, positions + 1)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        # Attention multiplies masked values by zero, so an earlier request's NaN must be cleared.
        for row in batch.blocks[batch.starts == 0, 0].tolist():
            self._cache[:, row, :, : self._written[row]] = 0
            self._written[row] = 0

        calls = list(self._calls(batch))
        if len(calls) == 1:
            return self._run(batch, calls[0][0])
        logits = self._new_logits(len(batch.logit_rows))
        req_indices, _ = batch.layout
        for profile, requests in calls:
            taken = np.isin(req_indices, requests)
            wanted = taken[batch.logit_rows]
            index = self._session.upload(
                {"tokens": np.flatnonzero(taken), "logits": np.flatnonzero(wanted)}
            )
            if (tree := batch.tree) is not None:
                ancestors = tree.ancestors[index["tokens"]]
                tree = TreeMask(tree.position_ids[taken], tree.prefix_lens[taken], ancestors)
            part = Batch(
                tokens=batch.tokens[index["tokens"]],
                starts=batch.starts[requests],
                counts=batch.counts[requests],
                blocks=batch.blocks[requests],
                logit_rows=(np.cumsum(taken) - 1)[batch.logit_rows[wanted]],
                features=None if batch.features is None else batch.features[index["tokens"]],
                tree=tree,
            )
            logits[index["logits"]] = self._run(part, profile)
            if batch.features is not None and part.features is not None:
                batch.features[index["tokens"]] = part.features
        return logits

    def _calls(self, batch: Batch) -> Iterator[tuple[int, np.ndarray]]:
        """Each call's profile and requests. Prefill goes apart, so that it pads no decoding row."""
        is_long = batch.counts > self._max_query
        if not is_long.all():
            yield onnx_graph.DECODE, np.flatnonzero(~is_long)
        # Prompts share a call only if no other row lies between them, and their padding fits.
        rows, group = batch.blocks[:, 0], list[int]()
        for request in sorted(np.flatnonzero(is_long).tolist(), key=rows.__getitem__):
            joined = [*group, request]
            if group and not (
                len(joined) <= onnx_graph.PREFILL_ROWS
                and rows[request] == rows[group[-1]] + 1
                and batch.starts[joined].max() + batch.counts[joined].max()
                <= self._model.block_size
            ):
                yield onnx_graph.PREFILL, np.sort(group)
                joined = [request]
            group = joined
        if group:
            yield onnx_graph.PREFILL, np.sort(group)

    def _run(self, batch: Batch, profile: int) -> Tensor:
        rows = batch.blocks[:, 0]
        low, high, query = int(rows.min()), int(rows.max()) + 1, int(batch.counts.max())
        req_indices, offsets = ragged(batch.counts)
        span_rows = rows - low

        # A row of the span that is not in the batch writes into its margin. A request's padding
        # repeats its last token, past its end.
        starts = np.full(high - low, self._margin_start)
        starts[span_rows] = batch.starts
        pad_index = np.zeros((high - low, query), np.int64)
        ends = np.cumsum(batch.counts)[:, None]
        pad_index[span_rows] = np.minimum(ends - batch.counts[:, None] + np.arange(query), ends - 1)
        self._written[rows] = np.maximum(self._written[rows], batch.starts + query)

        wanted = len(batch.logit_rows)
        tables = {
            "positions": batch.position_ids,
            "pad_index": pad_index,
            "unpad_index": span_rows[req_indices] * query + offsets,
            "write_starts": starts,
            "window_positions": np.arange((batch.starts + batch.counts).max()),
            "logit_rows": batch.logit_rows if wanted else np.zeros(1),  # no axis may be empty
        }
        if self.info.max_tree_nodes:
            inputs = self._session.upload(tables | {onnx_graph.PREFIX_LENS: batch.prefix_lens})
            inputs[onnx_graph.ANCESTOR_DEPTHS] = (
                self._no_ancestors[: len(req_indices)]
                if batch.tree is None
                else ancestor_depths(batch.tree.ancestors).int()
            )
        else:
            inputs = self._session.upload(tables)
        inputs["token_ids"] = batch.tokens.int()
        outputs = {onnx_graph.LOGITS: self._new_logits(max(wanted, 1))}
        if size := self.info.feature_size:  # a tapped target makes them even with no head loaded
            outputs[onnx_graph.NEW_FEATURES] = outputs[onnx_graph.LOGITS].new_empty(
                len(req_indices), size
            )
        if self.info.kind == "head":
            assert batch.features is not None
            inputs[onnx_graph.FEATURES] = batch.features
        caches, updated = self._span(low, high)
        self._session.run({**inputs, **caches}, {**outputs, **updated}, profile)
        if batch.features is not None:
            batch.features.copy_(outputs[onnx_graph.NEW_FEATURES])
        return outputs[onnx_graph.LOGITS][:wanted]

    def _new_logits(self, rows: int) -> Tensor:
        return torch.empty(rows, self.info.vocab_size, dtype=torch.float32, device=self.device)


def _span(cache: Tensor, low: int, high: int) -> tuple[Tensors, Tensors]:
    """Views of these rows of every cache, under the inputs' names and under the outputs'."""
    aliases, views = onnx_graph.cache_aliases(len(cache) // 2), cache[:, low:high].unbind()
    return dict(zip(aliases.values(), views, strict=True)), dict(zip(aliases, views, strict=True))
