"""PyTorch twins of the Triton kernels, which the interpreter runs far too slowly for a whole model.

A twin takes the grid and the kernel's arguments. For a paged cache it returns the KV indices
that it touched. tests/gpu/test_kernels.py holds each twin to its kernel.
"""

import torch

from sv_backend.models.attention import Layer, ancestor_depths, tree_key_positions
from sv_backend.sampling.nucleus import top_p_threshold


def rms_norm(grid, x, gain, out, epsilon, **_):
    out.copy_(torch.rms_norm(x.float(), gain.shape, gain, epsilon))


def store(grid, key, value, keys, values, kv_indices, **_):
    live = kv_indices >= 0
    written = kv_indices[live].long()
    for pool, new in ((keys, key), (values, value)):
        pool[written] = new[0].transpose(0, 1)[live]
    return {"keys": written, "values": written}


def attend(
    grid, query, keys, values, out, tiles, position_ids, prefix_lens, ancestors, blocks, **options
):
    size, cap = options["BLOCK"], options["SOFTCAP"]
    layer = Layer(0, options["scale"], options["WINDOW"], cap, options["SKIP"])
    tiles, read = tiles.view(-1, 5), []
    for count, base, offset, start, table in tiles[tiles[:, 0] > 0].tolist():
        tokens, cached = base + offset + torch.arange(count), torch.arange(start + offset + count)
        read.append(at := blocks[table + cached // size].long() * size + cached % size)
        k, v = (t[at].repeat_interleave(options["GROUP"], 1).float() for t in (keys, values))
        scores = torch.einsum("htd,chd->htc", query[0][:, tokens].float(), k) * layer.scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        key_positions = cached
        if (is_node := cached[-count:] >= prefix_lens[tokens]).any():
            depths = ancestor_depths(ancestors[tokens] * is_node)
            key_positions = tree_key_positions(prefix_lens[tokens], depths, cached)
        visible = layer.mask(position_ids[tokens, None], key_positions)
        weights = scores.masked_fill(~visible, -torch.inf).softmax(2)
        out[0, tokens] = torch.einsum("htc,chd->thd", weights, v).to(out.dtype)
    return dict.fromkeys(("keys", "values"), torch.cat(read))


def bisect(grid, scores, needed, unsettled, floor, **_):
    floor.copy_(top_p_threshold(scores, needed, unsettled.bool(), floor))


TWINS = {twin.__name__: twin for twin in (rms_norm, store, attend, bisect)}
