"""The time of GEMMs over 12-bit weights, as a share of that over the same ones in 16 bits.

python -m benchmarks.compact
"""

import argparse
import time
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from benchmarks.arguments import add_models
from sv_backend.runtimes.pytorch.cpu import compact
from sv_backend.runtimes.pytorch.cpu.linear import Bfloat16Linear, Slabs
from sv_backend.runtimes.pytorch.cpu.microkernel import HAS_BFLOAT16_DOT
from sv_backend.runtimes.pytorch.cpu.threads import share_threads


def seconds(layers: list[Bfloat16Linear], inputs: list[torch.Tensor]) -> float:
    began = time.perf_counter()
    for layer, x in zip(layers, inputs, strict=True):
        layer(x)
    return time.perf_counter() - began


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models(parser, "target")
    parser.add_argument("--layers", type=int, default=8, help="enough to outgrow the caches")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 8, 12, 16, 32, 128])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()
    if not HAS_BFLOAT16_DOT:
        parser.error("12-bit weights need a processor with AVX-512 BF16")

    share_threads()
    model = AutoModelForCausalLM.from_pretrained(args.target, dtype=torch.bfloat16)
    weights = [p for p in model.model.layers[: args.layers].parameters() if p.ndim == 2]
    memory = Slabs()
    in_12_bits = [Bfloat16Linear(weight, None, memory) for weight in weights]
    with patch.object(compact, "encode", return_value=None):
        in_16_bits = [Bfloat16Linear(weight, None, memory) for weight in weights]
    for rows in args.rows:
        inputs = [torch.randn(1, rows, weight.shape[1]) for weight in weights]
        _, *shares = (  # the first compiles
            seconds(in_12_bits, inputs) / seconds(in_16_bits, inputs)
            for _ in range(args.repeats + 1)
        )
        print(f"{rows:4} rows: {median(shares):.2f} ({min(shares):.2f}-{max(shares):.2f})")


if __name__ == "__main__":
    main()
