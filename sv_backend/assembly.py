"""The quick half of start-up: from settings and loaded models to an engine."""

import logging
from typing import NamedTuple

from sv_backend.config import POLICY_ROLES, Role, Settings
from sv_backend.drafters.model import ModelDrafter
from sv_backend.engine import Engine
from sv_backend.loading import Loaded
from sv_backend.policies.base import Policy
from sv_backend.policies.companion import Companion
from sv_backend.policies.costs import Costs, Probe, measure, measure_contended
from sv_backend.policies.fixed import FixedLength
from sv_backend.policies.overlap import OverlapChooser
from sv_backend.policies.trimming import Trimming
from sv_backend.runtimes.lane import Lane
from sv_backend.runtimes.model import Model
from sv_backend.sampling.acceptance import Acceptance, Coupled, Rejection
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.scheduler import Scheduler
from sv_backend.step import Step

log = logging.getLogger(__name__)

ACCEPTANCE: dict[str, type[Acceptance]] = {"coupled": Coupled, "rejection": Rejection}


class Parts(NamedTuple):
    """Stand-ins, for benchmarks that record or replay."""

    acceptance: Acceptance | None = None
    trimming: type[Trimming] = Trimming
    scheduler: type[Scheduler] = Scheduler


def assemble(settings: Settings, loaded: Loaded, parts: Parts | None = None) -> Engine:
    parts = parts or Parts()
    spec = loaded.runtimes["target"].spec
    roles = POLICY_ROLES[settings.chosen_policy]
    models = {role: Model(loaded.runtimes[role], role, spec.vocab_size) for role in roles}
    acceptance = parts.acceptance or ACCEPTANCE[settings.acceptance]()
    drafter = ModelDrafter(models["draft"], acceptance) if "draft" in models else None
    device = loaded.runtimes["target"].device
    idle = drafter is None or (settings.overlap == "auto" and device.type != "cuda")
    overlap, lane = OverlapChooser("off" if idle else settings.overlap), Lane(device)
    policy = _policy(settings, loaded, models, acceptance, lane, parts.trimming)

    pool = BlockPool(loaded.blocks, spec.block_size)
    scheduler = parts.scheduler(
        pool,
        settings.max_batch_size,
        loaded.max_len,
        settings.max_prefill_tokens,
        settings.prefix_caching,
    )
    return Engine(
        scheduler,
        Step(models["target"], drafter, policy, acceptance, lane, tuple(models.values())[1:]),
        models,
        overlap,
    )


def _policy(
    settings: Settings,
    loaded: Loaded,
    models: dict[Role, Model],
    acceptance: Acceptance,
    lane: Lane,
    trimming: type[Trimming],
) -> Policy:
    max_len = min(model.runtime.spec.max_len for model in models.values())
    limits = settings.draft_length if "draft" in models else 0, max_len, settings.max_verify_tokens
    if settings.chosen_policy in ("target", "sd"):
        return FixedLength(*limits)

    shape = min(settings.max_batch_size, loaded.blocks), settings.draft_length + 1
    probes = {role: Probe(model.runtime, *shape) for role, model in models.items()}
    for role, probe in probes.items():
        if role not in loaded.curves:
            log.info("Measuring the %s's costs", role)
            loaded.curves[role] = measure(probe)
    target = models["target"].runtime
    concurrent = target.device.type == "cuda" and settings.overlap != "off"
    contended = measure_contended(probes, lane) if concurrent else None
    costs = Costs({role: loaded.curves[role] for role in models}, target.spec.buckets, contended)
    companion = Companion(models["companion"], acceptance) if "companion" in models else None
    return trimming(*limits, costs, companion)
