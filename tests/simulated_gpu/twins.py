"""PyTorch twins of the Triton kernels, which the interpreter runs far too slowly for a whole model.

A twin takes the grid and the kernel's arguments. For a paged cache it returns the cells that it
touched. tests/gpu/test_kernels.py holds each twin to its kernel.
"""

import torch

from sv_backend.sampling.nucleus import top_p_threshold


def rms_norm(grid, x, gain, out, epsilon, **_):
    out.copy_(torch.rms_norm(x.float(), gain.shape, gain, epsilon))


def store(grid, key, value, keys, values, kv_indices, **_):
    live = kv_indices >= 0
    cells = kv_indices[live].long()
    for pool, new in ((keys, key), (values, value)):
        pool[cells] = new[0].transpose(0, 1)[live]
    return {"keys": cells, "values": cells}


def attend(grid, query, keys, values, out, tiles, positions, blocks, scale, **constants):
    size, window, cap = constants["BLOCK"], constants["WINDOW"], constants["SOFTCAP"]
    tiles, read = tiles.view(-1, 5), []
    for count, base, offset, start, table in tiles[tiles[:, 0] > 0].tolist():
        own, cells = offset + torch.arange(count), torch.arange(start + offset + count)
        read.append(at := blocks[table + cells // size].long() * size + cells % size)
        k, v = (t[at].repeat_interleave(constants["GROUP"], 1).float() for t in (keys, values))
        scores = torch.einsum("htd,chd->htc", query[0][:, base + own].float(), k) * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        distance = positions[base + own, None] - cells
        seen = (distance > 0) & (distance < (window or torch.inf)) & (cells >= constants["SKIP"])
        seen |= cells == start + own[:, None]
        weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
        out[0, base + own] = torch.einsum("htc,chd->thd", weights, v).to(out.dtype)
    return dict.fromkeys(("keys", "values"), torch.cat(read))


def bisect(grid, scores, needed, unsettled, floor, **_):
    floor.copy_(top_p_threshold(scores, needed, unsettled.bool(), floor))


TWINS = {twin.__name__: twin for twin in (rms_norm, store, attend, bisect)}
