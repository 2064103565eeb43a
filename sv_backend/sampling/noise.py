"""Counter-based randomness: a pure function of its key, so no state can depend on the batch."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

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
    return torch.from_numpy(uniform).to(chance.device, non_blocking=True) < chance


def perturb(scores: Tensor, keys: np.ndarray, greedy: np.ndarray) -> Tensor:
    """Add Gumbel noise to the rows that sample: a row's argmax is then a draw from its softmax."""
    if greedy.all():
        return scores
    noisy = _log_exponential(keys, scores.shape[1], scores.device)
    if greedy.any():
        noisy *= torch.from_numpy(~greedy).to(scores.device, non_blocking=True)[:, None]
    return torch.sub(scores, noisy, out=noisy)


@cache
def _token_words(width: int, device: torch.device) -> Tensor:
    words = derive(np.zeros(1, np.uint64), np.arange(width)).astype(np.uint32)
    # Equal words would give two tokens equal noise under every key, so the ids fill the low bits.
    low = np.uint32((1 << 20) - 1)
    words = (words & ~low) | (np.arange(width, dtype=np.uint32) & low)
    return torch.from_numpy(words.view(np.int32)).to(device)


def _log_exponential(keys: np.ndarray, width: int, device: torch.device) -> Tensor:
    """The logarithm of a standard exponential per key and token id: minus a Gumbel."""
    halves = torch.from_numpy(keys.view(np.int32).reshape(-1, 2)).to(device, non_blocking=True)
    # Multiply-xorshift rounds on wrapping int32; the masks make the shifts logical.
    h = (_token_words(width, device) ^ halves[:, :1]).mul_(0x21F0AAAD)
    h ^= (h >> 15).bitwise_and_(0x1FFFF)
    h.add_(halves[:, 1:]).mul_(0x735A2D97)
    h ^= (h >> 16).bitwise_and_(0xFFFF)
    h.mul_(0x7FEB352D)
    # Small uniforms become the large Gumbels that decide a draw, so they keep all 31 bits.
    uniform = h.float().abs_().add_(0.5)
    return uniform.mul_(-(1 - 2.0**-24) * 2.0**-31).log1p_().neg_().log_()
