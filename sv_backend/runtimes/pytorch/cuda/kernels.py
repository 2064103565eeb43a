"""Triton-language kernels. Every size that changes between steps is read from device memory, so
that a CUDA graph can replay them."""

import triton
import triton.language as tl


@triton.jit
def store(
    key: tl.tensor,
    value: tl.tensor,
    keys: tl.tensor,  # [KV indices, KV_HEADS, D]
    values: tl.tensor,
    kv_indices: tl.tensor,  # [T]; -1 for padding
    key_head: tl.tensor,  # strides
    key_token: tl.tensor,
    value_head: tl.tensor,
    value_token: tl.tensor,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    kv_index = tl.load(kv_indices + token).to(tl.int64)
    d = tl.arange(0, D_PADDED)
    live = d < tl.where(kv_index >= 0, D, 0)
    at = (kv_index * KV_HEADS + head) * D + d
    tl.store(keys + at, tl.load(key + head * key_head + token * key_token + d, live), live)
    tl.store(values + at, tl.load(value + head * value_head + token * value_token + d, live), live)


@triton.jit
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,  # [T, heads, D]
    tiles: tl.tensor,  # [tiles, 5]: see `tables.py`
    position_ids: tl.tensor,
    prefix_lens: tl.tensor,
    ancestors: tl.tensor,  # [T] int64; read only for the nodes of a tree
    blocks: tl.tensor,
    query_head: tl.tensor,  # strides
    query_token: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    SKIP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    D_PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile: a few tokens of one request, times the query heads that share one KV head."""
    tile, kv_head = tiles + 5 * tl.program_id(0), tl.program_id(1)
    count = tl.load(tile)
    if count > 0:
        base, offset = tl.load(tile + 1), tl.load(tile + 2)
        start, table = tl.load(tile + 3), blocks + tl.load(tile + 4)
        row, d = tl.arange(0, ROWS), tl.arange(0, D_PADDED)
        own = offset + tl.minimum(row // GROUP, count - 1)  # padding repeats the last token
        token, head = base + own, kv_head * GROUP + row % GROUP
        inside = (d < D)[None, :]
        q_at = (head * query_head + token * query_token)[:, None] + d[None, :]
        q = tl.load(query + q_at, inside, 0.0)
        position, prefix_len = tl.load(position_ids + token), tl.load(prefix_lens + token)
        cache_position, end = start + own, start + offset + count

        is_node = cache_position >= prefix_len
        path = tl.load(ancestors + token, is_node, 0)
        tree_start = tl.min(tl.where(is_node, prefix_len, end), 0)
        if WINDOW > 0 and WINDOW < 64:  # clear the ancestors that the window has passed
            passed = position + 1 - prefix_len - WINDOW
            for cleared in range(tl.max(passed, 0)):
                path = tl.where(cleared < passed, path & (path - 1), path)

        low = 0
        if WINDOW > 0:
            low = tl.maximum(tl.min(position, 0) - WINDOW + 1, 0) // KEYS * KEYS
        peak = tl.full([ROWS], -1e30, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        sums = tl.zeros([ROWS, D_PADDED], tl.float32)
        for first in range(low, end, KEYS):
            key = first + tl.arange(0, KEYS)  # cache positions
            written = key < end  # never read past the end: stale entries may hold NaN
            block = tl.load(table + key // BLOCK, written, 0).to(tl.int64)
            at = (((block * BLOCK + key % BLOCK) * KV_HEADS + kv_head) * D)[:, None] + d[None, :]
            k = tl.load(keys + at, written[:, None] & inside, 0.0)
            v = tl.load(values + at, written[:, None] & inside, 0.0)

            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if SOFTCAP > 0:
                scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
            visible = key[None, :] < prefix_len[:, None]
            if WINDOW > 0:
                visible = visible & (position[:, None] - key[None, :] < WINDOW)
            if SKIP > 0:
                visible = visible & ((key >= SKIP)[None, :] | (key[None, :] == position[:, None]))
            if first + KEYS > tree_start:  # only the last keys of a tile that has nodes
                node = key[None, :] - prefix_len[:, None]
                on_path = ((path[:, None] >> (node & 63).to(tl.int64)) & 1) != 0
                visible = visible | (on_path & (node >= 0) & (node < 64))
            scores = tl.where(visible, scores, -float("inf"))

            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total = total * decay + tl.sum(weights, 1)
            sums = sums * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
            peak = higher

        out_at = ((token * KV_HEADS * GROUP + head) * D)[:, None] + d[None, :]
        result = (sums / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + out_at, result, (row < count * GROUP)[:, None] & inside)


@triton.jit
def rms_norm(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    scaled = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * tl.load(gain + column, inside)
    tl.store(out + at, scaled.to(out.dtype.element_ty), inside)
