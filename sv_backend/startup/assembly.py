"""The quick half of start-up: from settings and loaded models to an engine."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from sv_backend.config import PolicyName, Role, Settings
from sv_backend.drafters.base import Drafter
from sv_backend.drafters.companion import Companion
from sv_backend.drafters.model import ModelDrafter
from sv_backend.drafters.ngram import NgramDrafter
from sv_backend.engine.core import Engine
from sv_backend.engine.step import Step
from sv_backend.parallel.draft_dispatch import share_out
from sv_backend.policies.auto.policy import Auto
from sv_backend.policies.base import Policy, PolicyContext
from sv_backend.policies.cost.curves import PassTimer, measure, measure_contended
from sv_backend.policies.cost.model import Costs
from sv_backend.policies.estimator import Predictor
from sv_backend.policies.fixed import FixedLength
from sv_backend.policies.trimming import Trimming
from sv_backend.runner.model_runner import ModelRunner
from sv_backend.runner.streams import DraftStream
from sv_backend.runtimes.base import SupportsTreeMask
from sv_backend.sampling.acceptance import Acceptance, Coupled, Rejection
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.overlap import OverlapChooser
from sv_backend.scheduling.scheduler import Scheduler
from sv_backend.startup.loading import Loaded
from sv_backend.startup.warm_up import EveryHelper, warm_up

log = logging.getLogger(__name__)

ACCEPTANCE: dict[str, type[Acceptance]] = {"coupled": Coupled, "rejection": Rejection}
POLICIES: dict[PolicyName, Callable[[PolicyContext], Policy]] = {
    "auto": Auto,
    "sv": Trimming,
    "confidence": Trimming,
    "sd": FixedLength,
    "target": FixedLength,
}


class Overrides(NamedTuple):
    """Stand-ins, for benchmarks that record, replay or bring a rival policy."""

    acceptance: Acceptance | None = None
    policy: Callable[[PolicyContext], Policy] | None = None
    scheduler: type[Scheduler] = Scheduler


def assemble(settings: Settings, loaded: Loaded, overrides: Overrides | None = None) -> Engine:
    if loaded.runtimes["target"].device.type == "cuda":
        log.info("Compiling the sampling kernels")
        quiet = settings.replace(overlap="off", prefix_caching=False)
        warm_up(_engine(quiet, loaded, Overrides(policy=EveryHelper)), settings.tensor_parallel)
    return _engine(settings, loaded, overrides or Overrides())


def _engine(settings: Settings, loaded: Loaded, overrides: Overrides) -> Engine:
    target = loaded.runtimes["target"]
    info, device = target.info, target.device
    models = {
        role: ModelRunner(loaded.runtimes[role], role, info.vocab_size) for role in settings.roles
    }
    acceptance = overrides.acceptance or ACCEPTANCE[settings.acceptance]()
    overlap = OverlapChooser(settings.overlap if _may_overlap(settings, loaded) else "off")
    draft_stream = DraftStream(device)
    context = PolicyContext(
        drafter=_drafter(settings, models, acceptance),
        lookup=NgramDrafter(info.vocab_size, acceptance),
        companion=Companion(models["companion"], acceptance) if "companion" in models else None,
        costs=partial(measure_costs, settings, loaded, draft_stream),
        predictor=loaded.warm.predictor if loaded.warm else Predictor,
        depth=settings.draft_length if settings.speculates else 0,
        max_lens={role: model.runtime.info.max_len for role, model in models.items()},
        max_verify_tokens=settings.max_verify_tokens,
        max_prefill_tokens=settings.max_prefill_tokens,
        vocab_size=info.vocab_size,
        may_stop_early=settings.acceptance == "coupled" and device.type == "cpu",
        use_siblings=settings.acceptance == "coupled" and info.max_tree_nodes > 0,
    )
    if loaded.executor:
        context = share_out(context, loaded.executor, models, acceptance)
    policy = overrides.policy or POLICIES[settings.policy]
    scheduler = overrides.scheduler(
        BlockPool(loaded.blocks, info.block_size),
        settings.max_batch_size,
        loaded.max_len,
        settings.max_prefill_tokens,
        settings.prefix_caching,
        partial(_copy_prefix, cast(SupportsTreeMask, target), draft_stream)
        if info.max_tree_nodes
        else None,
    )
    return Engine(
        scheduler,
        Step(models["target"], policy(context), acceptance, draft_stream),
        models,
        overlap,
    )


def _may_overlap(settings: Settings, loaded: Loaded) -> bool:
    """It can pay only on a GPU, and not on several, where the host waits for the target's pass."""
    can_pay = loaded.runtimes["target"].device.type == "cuda" and not loaded.executor
    return "draft" in settings.roles and settings.overlap in (
        ("on", "auto") if can_pay else ("on",)
    )


def _copy_prefix(
    target: SupportsTreeMask, draft_stream: DraftStream, sources: np.ndarray, targets: np.ndarray
) -> None:
    """On the helpers' stream. No request holds the source block, so it may be handed out at once,
    and an early exit would overwrite it while the copy waited behind the target's pass."""
    with draft_stream.use():
        target.copy_kv(sources, targets)


def _drafter(
    settings: Settings, models: dict[Role, ModelRunner], acceptance: Acceptance
) -> Drafter | None:
    if "draft" in models:
        return ModelDrafter(models["draft"], acceptance)
    return NgramDrafter(models["target"].vocab_size, acceptance) if settings.speculates else None


def measure_costs(settings: Settings, loaded: Loaded, draft_stream: DraftStream) -> Costs:
    shape = min(settings.max_batch_size, loaded.blocks), settings.draft_length + 1
    target = loaded.runtimes["target"]
    probes = {role: PassTimer(loaded.runtimes[role], *shape) for role in settings.roles}
    if target.info.max_tree_nodes:  # a sibling for each draft token
        probes["target"] = PassTimer(target, shape[0], 2 * shape[1] - 1)
    for role, probe in probes.items():
        if role not in loaded.curves:
            log.info("Measuring the %s's costs", role)
            loaded.curves[role] = measure(probe)
    contended = None
    if target.device.type == "cuda" and _may_overlap(settings, loaded):
        if settings.roles not in loaded.contended:
            loaded.contended[settings.roles] = measure_contended(probes, draft_stream)
        contended = loaded.contended[settings.roles]
    return Costs({role: loaded.curves[role] for role in probes}, target.info.buckets, contended)
