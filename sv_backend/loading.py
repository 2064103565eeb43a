"""The slow half of start-up: from settings to loaded models with their caches."""

import logging
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch

from sv_backend.config import Role, Settings
from sv_backend.errors import SetupError
from sv_backend.memory import size_cache
from sv_backend.parallel.ranks import Ranks
from sv_backend.parallel.start import start
from sv_backend.policies.curves import Curve
from sv_backend.runtimes.attached.features import join_head
from sv_backend.runtimes.base import Exiting, Runtime
from sv_backend.runtimes.checkpoint import Checkpoint
from sv_backend.runtimes.engines.folder import EngineFolder
from sv_backend.runtimes.engines.reference import Comparison
from sv_backend.runtimes.pytorch.load import load
from sv_backend.runtimes.sources import open_checkpoints
from sv_backend.warm_start import WarmStart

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
    ranks: Ranks | None = None  # with tensor_parallel above 1
    warm: WarmStart | None = None
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # the target's own


def load_models(settings: Settings) -> Loaded:
    warm = WarmStart.open(settings) if settings.profile else None
    loaded = _load(settings)
    if warm:
        loaded.warm, loaded.curves = warm, warm.curves(loaded.runtimes["target"].device)
    return loaded


def _load(settings: Settings) -> Loaded:
    if not settings.engines:
        return _load_checkpoints(settings)
    loaded, comparisons = load_engines(settings)
    for comparison in comparisons:
        comparison.require_match()
    return loaded


def _load_checkpoints(settings: Settings) -> Loaded:
    device = resolve_device(settings.device)
    names = {role: getattr(settings, role) for role in settings.roles}
    checkpoints = open_checkpoints(names, settings.max_model_len)

    max_tokens = settings.max_step_tokens
    if settings.tensor_parallel > 1:
        ranks, shared, blocks, max_len = start(settings, checkpoints, device, max_tokens)
        return replace(_loaded(shared, checkpoints[0], blocks, max_len), ranks=ranks)
    runtimes: dict[Role, Runtime] = {}
    for checkpoint in checkpoints:
        log.info("Loading the %s, %s", checkpoint.role, checkpoint.name)
        if checkpoint.kind == "exit":
            target = cast(Exiting, runtimes["target"])
            runtimes[checkpoint.role] = target.exit(checkpoint.layers)
        else:
            runtimes[checkpoint.role] = load(checkpoint, settings.dtype, device, max_tokens)
    return _with_caches(settings, runtimes, checkpoints[0])


def load_engines(settings: Settings) -> tuple[Loaded, list[Comparison]]:
    """The engines, and how each compares with its reference. Only those that match may serve."""
    engines = EngineFolder(settings.engines_folder)
    roles = settings.roles
    device = resolve_device(engines.device_name(settings.device))
    engines.check(roles, device)
    target = engines.target_checkpoint()

    runtimes: dict[Role, Runtime] = {}
    for role in roles:
        log.info("Loading the %s's engine, %s", role, getattr(settings, role))
        runtimes[role] = engines.open(role, device, runtimes.get("target"))
    loaded = _with_caches(settings, runtimes, target)
    loaded.eos_ids |= frozenset(engines.manifest.eos_ids)
    log.info("Comparing the engines with their references")
    return loaded, [engines.compare(role, loaded.runtimes[role], loaded.blocks) for role in roles]


def _with_caches(settings: Settings, runtimes: dict[Role, Runtime], target: Checkpoint) -> Loaded:
    runtimes = join_head(runtimes)
    specs = [runtime.spec for runtime in runtimes.values()]
    blocks, max_len = size_cache(settings, specs, runtimes["target"].device)
    log.info("Preparing kernels (the first start compiles them)")
    for runtime in runtimes.values():
        runtime.allocate(blocks)
    return _loaded(runtimes, target, blocks, max_len)


def _loaded(runtimes: dict[Role, Runtime], target: Checkpoint, blocks: int, max_len: int) -> Loaded:
    defaults = target.sampling_defaults
    return Loaded(
        runtimes, target.tokenizer, target.eos_ids, blocks, max_len, sampling_defaults=defaults
    )


def resolve_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name == "auto":
        name = "cuda" if gpus else "cpu"
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name not in choices:
        raise SetupError(f"device={name!r} is not available; use one of: {', '.join(choices)}.")
    return torch.device("cuda:0" if name == "cuda" else name)
