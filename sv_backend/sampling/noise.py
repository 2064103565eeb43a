"""Counter-based randomness: a pure function of its key, so no state can depend on the batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from sv_backend.runtimes.device import upload
from sv_backend.sampling.fast_paths import fused

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive(keys: np.ndarray, *counters: np.ndarray | int) -> np.ndarray:
    """Fresh 64-bit keys, one SplitMix64 output per counter."""
    for counter in counters:
        index = np.atleast_1d(counter).astype(np.uint64) + np.uint64(1)
        keys = _mix(_mix(keys) + index * _GOLDEN)
    return keys


def _mix(z: np.ndarray) -> np.ndarray:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def coin(chance: Tensor, keys: np.ndarray) -> Tensor:
    """True with probability `chance` [R]."""
    uniform = (keys >> np.uint64(11)) * 2.0**-53
    return upload(uniform, chance.device) < chance


def perturb(scores: Tensor, keys: np.ndarray, greedy: np.ndarray) -> Tensor:
    """Add Gumbel noise to the rows that sample: a row's argmax is then a draw from its softmax."""
    if greedy.all():
        return scores[:]  # a function that is given one object twice is compiled anew
    device = scores.device
    if scores.is_cpu and not greedy.any():
        # The nodes of a level share a key. On a GPU, hashing again costs less than a second kernel.
        distinct, inverse = np.unique(keys, return_inverse=True)
        if len(distinct) < len(keys):
            zeros = scores.new_zeros(()).expand(len(distinct), scores.shape[1])
            return perturb(zeros, distinct, greedy[: len(distinct)])[inverse].add_(scores)
    halves = upload(keys.view(np.int32).reshape(-1, 2), device)
    heat = upload((~greedy).astype(np.float32)[:, None], device)
    return _add_gumbel(scores, _token_words(scores.shape[1], device), halves, heat)


@cache
def _token_words(width: int, device: torch.device) -> Tensor:
    words = derive(np.zeros(1, np.uint64), np.arange(width)).astype(np.uint32)
    # Equal words would give two tokens equal noise under every key, so the ids fill the low bits.
    low = np.uint32((1 << 20) - 1)
    words = (words & ~low) | (np.arange(width, dtype=np.uint32) & low)
    return torch.from_numpy(words.view(np.int32)).to(device)


@fused
def _add_gumbel(scores: Tensor, words: Tensor, halves: Tensor, heat: Tensor) -> Tensor:
    # Multiply-xorshift rounds on wrapping int32; the masks make the shifts logical.
    h = (words ^ halves[:, :1]).mul_(0x21F0AAAD)
    h ^= (h >> 15).bitwise_and_(0x1FFFF)
    h.add_(halves[:, 1:]).mul_(0x735A2D97)
    h ^= (h >> 16).bitwise_and_(0xFFFF)
    h.mul_(0x7FEB352D)
    # Small uniforms become the large Gumbels that decide a draw, so they keep all 31 bits.
    uniform = h.float().abs_().add_(0.5)
    exponential = uniform.mul_(-(1 - 2.0**-24) * 2.0**-31).log1p_().neg_()
    return torch.addcmul(scores, exponential.log_(), heat, value=-1)
