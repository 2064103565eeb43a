"""Decoding speed of transformers' `generate` and `generate_batch` at the same shapes."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from sv_backend.bench.gpu.shapes import Case, random_model
from sv_backend.errors import first_line


def time_transformers(method: str, case: Case, device: torch.device) -> Iterator[dict[str, Any]]:
    """Greedy, which is their cheapest. A short run is subtracted from a long one, so that prefill
    and set-up cancel."""
    model = random_model(case.target, device)

    def seconds(batch: int, new: int) -> float:
        config = GenerationConfig(
            max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0
        )
        ids = torch.randint(1, model.config.vocab_size, (batch, case.prompt_tokens))
        began = time.perf_counter()
        if method == "generate":
            sequences = model.generate(ids.to(device), generation_config=config).cpu()
            made = sequences.numel() - ids.numel()
        else:
            results = model.generate_batch(ids.tolist(), config, progress_bar=False)
            made = sum(len(result.generated_tokens) for result in results.values())
        if made != batch * new:
            raise RuntimeError(f"it made {made} tokens of {batch * new}")
        return time.perf_counter() - began

    timed = case.new_tokens // 2
    for batch in case.batch_sizes:
        row = {"shape": case.target, "batch": batch, "arm": f"transformers {method}"}
        try:
            if batch == case.batch_sizes[0]:
                seconds(batch, 2)
            short, long = seconds(batch, 2), seconds(batch, timed + 2)
            if long <= short:
                raise RuntimeError("its set-up time varied by more than the decoding took")
            yield {**row, "tokens_per_second": batch * timed / (long - short)}
        except Exception as error:  # out of memory, most likely; the other batch sizes still count
            yield {**row, "error": first_line(error)}
