"""Decoding speed of transformers' `generate` and `generate_batch` at the same shapes."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from sv_backend.bench.gpu.ours import Job
from sv_backend.bench.gpu.shapes import random_model
from sv_backend.errors import first_line


def time_baseline(method: str, job: Job, device: torch.device) -> Iterator[dict[str, Any]]:
    """Greedy, which is their cheapest. Prefill and set-up cancel out of a difference of runs."""
    model = random_model(job.target, device)

    def seconds(batch: int, new: int) -> float:
        config = GenerationConfig(
            max_new_tokens=new, do_sample=False, eos_token_id=-1, pad_token_id=0
        )
        ids = torch.randint(1, model.config.vocab_size, (batch, job.prompt))
        began = time.perf_counter()
        if method == "generate":
            made = (
                model.generate(ids.to(device), generation_config=config).cpu().numel() - ids.numel()
            )
        else:
            results = model.generate_batch(ids.tolist(), config, progress_bar=False)
            made = sum(len(result.generated_tokens) for result in results.values())
        if made != batch * new:
            raise RuntimeError(f"it made {made} tokens of {batch * new}")
        return time.perf_counter() - began

    timed = job.new // 2
    for batch in job.batches:
        row = {"shape": job.target, "batch": batch, "arm": f"transformers {method}"}
        try:
            if batch == job.batches[0]:
                seconds(batch, 2)
            short, long = seconds(batch, 2), seconds(batch, timed + 2)
            if long <= short:
                raise RuntimeError("its set-up time varied by more than the decoding took")
            yield {**row, "tokens_per_second": batch * timed / (long - short)}
        except Exception as error:  # out of memory, most likely; the other cells still count
            yield {**row, "error": first_line(error)}
