"""Qwen2.5's shapes with random weights, and what the hardware allows for them."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

_MATRIX_SIDE = 8192
_FIELDS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2, 151936, True),
    "1.5B": (1536, 8960, 28, 12, 2, 151936, True),
    "14B": (5120, 13824, 48, 40, 8, 152064, False),
    "32B": (5120, 27648, 64, 40, 8, 152064, False),
    "toy": (32, 64, 1, 2, 1, 96, False),
}


def random_model(name: str, device: torch.device) -> Any:
    config = Qwen2Config(**dict(zip(_FIELDS, SHAPES[name], strict=True)))
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class Size:
    weights: int  # multiplied per token: all but an untied embedding table
    weight_bytes: int  # held
    itemsize: int
    kv_bytes: int  # per token

    @classmethod
    def of(cls, model: Any) -> "Size":
        config, itemsize = model.config, model.dtype.itemsize
        total = sum(parameter.numel() for parameter in model.parameters())
        table = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
        kv_width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
        kv_bytes = 2 * config.num_hidden_layers * kv_width * itemsize
        return cls(total - table, total * itemsize, itemsize, kv_bytes)

    def held_bytes(self, tokens: int) -> int:
        return self.weight_bytes + tokens * self.kv_bytes


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls, device: torch.device) -> "Roofline":
        side = _MATRIX_SIDE
        matrix = torch.randn(side, side, dtype=torch.bfloat16, device=device)
        source = matrix.repeat(8, 1)
        copy = torch.empty_like(source)

        def seconds(work: Any) -> float:
            work()[0, 0].item()
            began = time.perf_counter()
            for _ in range(9):
                work()
            work()[0, 0].item()
            return (time.perf_counter() - began) / 10

        moving = 2 * source.nbytes / seconds(lambda: copy.copy_(source))
        return cls(moving, 2 * side**3 / seconds(lambda: matrix @ matrix))

    def step_seconds(self, size: Size, batch: int, context: int) -> float:
        """The floor for one token per request: weights and cache read once, or the arithmetic."""
        moved = size.weights * size.itemsize + batch * context * size.kv_bytes
        return max(moved / self.bytes_per_second, 2 * size.weights * batch / self.flops)
