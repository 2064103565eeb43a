"""The slow half of start-up: from settings to loaded models with their caches."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch

from sv_backend.config import POLICY_ROLES, Role, Settings
from sv_backend.errors import SetupError
from sv_backend.memory import size_cache
from sv_backend.policies.costs import Curve
from sv_backend.runtimes.base import Runtime
from sv_backend.runtimes.checkpoint import Checkpoint
from sv_backend.runtimes.pytorch.load import load

log = logging.getLogger(__name__)


@dataclass
class Loaded:
    """Several engines may be assembled over these, but only one may have requests at a time."""

    runtimes: dict[Role, Runtime]
    tokenizer: Any
    eos_ids: frozenset[int]
    blocks: int
    max_len: int
    curves: dict[Role, Curve] = field(default_factory=dict)  # measured when first needed


def load_models(settings: Settings) -> Loaded:
    device = resolve_device(settings.device)
    roles = POLICY_ROLES[settings.chosen_policy]
    # Every cheap check comes before the first weight is read.
    target, *helpers = (Checkpoint(role, getattr(settings, role)) for role in roles)
    tokenizer = target.tokenizer
    for helper in helpers:
        helper.check_tokenizer(target)
    if (settings.max_model_len or 0) > target.max_len:
        raise SetupError(
            f"max_model_len={settings.max_model_len} exceeds the target's limit; "
            f"use at most {target.max_len}."
        )

    max_tokens = settings.max_prefill_tokens + settings.max_batch_size * (settings.draft_length + 1)
    runtimes: dict[Role, Runtime] = {}
    for checkpoint in (target, *helpers):
        log.info("Loading the %s, %s", checkpoint.role, checkpoint.name)
        runtimes[checkpoint.role] = load(checkpoint, settings.dtype, device, max_tokens)

    blocks, max_len = size_cache(settings, [r.spec for r in runtimes.values()], device)
    log.info("Preparing kernels (the first start compiles them)")
    for runtime in runtimes.values():
        runtime.allocate(blocks)
    return Loaded(runtimes, tokenizer, target.eos_ids, blocks, max_len)


def resolve_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in choices:
        raise SetupError(f"device={name!r} is not available; use one of: {', '.join(choices)}.")
    return torch.device("cuda:0" if name == "cuda" else name)
