"""Records what stock transformers predicts, in float32, for an engine to be held to."""

from itertools import cycle, islice
from typing import Any

import torch

from sv_backend.build.backend import Job
from sv_backend.runtimes.engines.reference import LENGTH, Reference

# Real text, on which a prediction leans on its context; a broken cache then shows.
_TEXTS = (
    "The ferry leaves the north harbour at six, stops at two small islands, and reaches the "
    "south harbour by noon. In winter the ferry leaves the north harbour an hour later.",
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\nprint(mean([2, 4, 9]))\n",
    "Question: Mira has 12 apples and gives 5 to Tom. How many apples does Mira have left? "
    "Answer: Mira has 12 - 5 = 7 apples left.",
)
_TOP = 8


@torch.no_grad()
def record(job: Job) -> Reference:
    length, tokenizer = min(LENGTH, job.model.max_len), job.checkpoint.tokenizer
    texts = [list(islice(cycle(tokenizer.encode(text)), length)) for text in _TEXTS]
    tokens = torch.tensor(texts).clamp(max=job.model.vocab_size - 1)
    model = job.checkpoint.load("auto")
    for module in model.modules():
        _widen_while_running(module)
    logits = model(input_ids=tokens, use_cache=False).logits
    logprobs, ids = logits.log_softmax(-1).topk(min(_TOP, job.model.vocab_size))
    return Reference(tokens, ids, logprobs)


def _widen_while_running(module: torch.nn.Module) -> None:
    """One layer at a time is in float32, so a large model needs little more than its own size."""
    saved = [(weight, weight.data) for weight in module.parameters(recurse=False)]

    def widen(*_: Any) -> None:
        for weight, data in saved:
            weight.data = data.float()

    def restore(*_: Any) -> None:
        for weight, data in saved:
            weight.data = data

    module.register_forward_pre_hook(widen)
    module.register_forward_hook(restore)
