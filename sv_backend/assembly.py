"""The quick half of start-up: from settings and loaded models to an engine."""

import logging

from sv_backend.config import POLICY_ROLES, Role, Settings
from sv_backend.drafters.model import ModelDrafter
from sv_backend.engine import Engine
from sv_backend.loading import Loaded
from sv_backend.policies.base import Policy
from sv_backend.policies.companion import Companion
from sv_backend.policies.costs import Costs, measure
from sv_backend.policies.fixed import FixedLength
from sv_backend.policies.trimming import Trimming
from sv_backend.runtimes.model import Model
from sv_backend.sampling.acceptance import Acceptance, Coupled, Rejection
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.scheduler import Scheduler
from sv_backend.step import Step

log = logging.getLogger(__name__)

ACCEPTANCE: dict[str, type[Acceptance]] = {"coupled": Coupled, "rejection": Rejection}


def assemble(settings: Settings, loaded: Loaded) -> Engine:
    spec = loaded.runtimes["target"].spec
    roles = POLICY_ROLES[settings.chosen_policy]
    models = {role: Model(loaded.runtimes[role], role, spec.vocab_size) for role in roles}
    acceptance = ACCEPTANCE[settings.acceptance]()
    drafter = ModelDrafter(models["draft"], acceptance) if "draft" in models else None
    policy = _policy(settings, loaded, models, acceptance)

    pool = BlockPool(loaded.blocks, spec.block_size)
    scheduler = Scheduler(
        pool,
        settings.max_batch_size,
        loaded.max_len,
        settings.max_prefill_tokens,
        settings.prefix_caching,
    )
    return Engine(scheduler, Step(models["target"], drafter, policy, acceptance), models)


def _policy(
    settings: Settings, loaded: Loaded, models: dict[Role, Model], acceptance: Acceptance
) -> Policy:
    max_len = min(model.runtime.spec.max_len for model in models.values())
    limits = settings.draft_length if "draft" in models else 0, max_len, settings.max_verify_tokens
    if settings.chosen_policy in ("target", "sd"):
        return FixedLength(*limits)

    for role, model in models.items():
        if role not in loaded.curves:
            log.info("Measuring the %s's costs", role)
            shape = settings.max_batch_size, settings.draft_length + 1
            loaded.curves[role] = measure(model.runtime, loaded.blocks, *shape)
    companion = Companion(models["companion"], acceptance) if "companion" in models else None
    return Trimming(*limits, Costs({role: loaded.curves[role] for role in models}), companion)
