"""The tensors of the exported graph, which its builder and its runtime must agree on.

Dense layers see packed tokens. Only attention is padded: `rows` neighbouring rows of the cache
each take `query` new cells, and attend to the first `window` cells.
"""

from sv_backend.formats.manifest import Limits

# All int32, with their axes.
INPUTS = {
    "token_ids": ("tokens",),
    "positions": ("tokens",),
    "pad_index": ("rows", "query"),  # the token in each new cell; any token in a spare one
    "unpad_index": ("tokens",),  # each token's cell, as row * query + offset
    "write_starts": ("rows",),
    "window_positions": ("window",),  # 0, 1, 2, ...
    "logit_rows": ("logits",),
}
LOGITS = "output_logits"  # float32 [logits, vocabulary]
# float32 [tokens, feature size]. An EAGLE-3 head has both; its target has the output.
FEATURES, NEW_FEATURES = "features", "new_features"

# The optimisation profiles: many rows of a few tokens, and a few rows of many.
DECODE, PREFILL = 0, 1
PREFILL_ROWS = 4


def axes(name: str) -> tuple[str, ...]:
    """An input's leading axes, whose sizes vary."""
    return (INPUTS | {FEATURES: ("tokens",)}).get(name, ("rows",))  # the others are caches


def cache_aliases(layers: int) -> dict[str, str]:
    """Each cache's output and input, [rows, kv_heads, row length, head_size] at one address."""
    names = [f"{kind}_{layer}" for layer in range(layers) for kind in ("keys", "values")]
    return {f"new_{name}": name for name in names}


def row_length(max_len: int, limits: Limits) -> int:
    """Spare cells are written too, so a row ends in a margin that nothing reads.

    A multiple of 64 cells keeps the address of every row aligned.
    """
    return -(-(max_len + limits.max_query) // 64) * 64
