"""Engine settings. Python, the command line and Triton all take their names from here."""

from typing import Literal, Self

from pydantic import Field, model_validator

from sv_backend.errors import SetupError
from sv_backend.validation import Validated

Role = Literal["target", "draft", "companion"]
PolicyName = Literal["sv", "confidence", "sd", "target"]

# Richest first: the default is the first policy whose models are all given.
POLICY_ROLES: dict[PolicyName, tuple[Role, ...]] = {
    "sv": ("target", "draft", "companion"),
    "confidence": ("target", "draft"),
    "sd": ("target", "draft"),
    "target": ("target",),
}


class Settings(Validated):
    _error = SetupError

    target: str | None = Field(
        None, min_length=1, description="The model whose output you get: hub name or folder."
    )
    draft: str | None = Field(None, min_length=1, description="Small model that proposes tokens.")
    companion: str | None = Field(
        None, min_length=1, description="Model that predicts which proposals will be accepted."
    )
    runtime: Literal["torch"] = Field("torch", description="What runs the models.")
    policy: PolicyName | None = Field(
        None, description="How to speculate. Default: the richest that the given models allow."
    )
    acceptance: Literal["coupled", "rejection"] = Field(
        "coupled", description="Both are exact; under coupled, a seed gives one text at any load."
    )
    draft_length: int = Field(5, ge=1, le=16, description="Tokens drafted per request per step.")
    max_verify_tokens: int | None = Field(
        None, ge=0, description="Cap on draft tokens verified per step, over the whole batch."
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="Weights of all models. auto: the target as saved, helpers for speed."
    )
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    max_batch_size: int = Field(64, ge=1, le=4096, description="Requests that run at once.")
    max_model_len: int | None = Field(
        None, ge=2, description="Prompt plus output tokens per request. Default: the target's."
    )
    max_prefill_tokens: int = Field(
        512, ge=1, le=65536, description="Prompt tokens read per step, beside the decoding."
    )
    kv_cache_tokens: int | None = Field(
        None, ge=2, description="Tokens cached over all requests. Default: from free memory."
    )

    prefix_caching: bool = Field(True, description="Reuse the KV cache of repeated prefixes.")
    max_queue_size: int = Field(
        1024, ge=0, description="Requests that a server lets wait beyond a full batch."
    )

    @model_validator(mode="after")
    def _check_models(self) -> Self:
        if self.target is None:
            raise ValueError("No model was given; set target to a hub name or a folder.")
        if self.companion and not self.draft:
            raise ValueError("A companion scores a draft's tokens; set draft too.")
        for role in POLICY_ROLES[self.chosen_policy]:
            if getattr(self, role) is None:
                raise ValueError(f"Policy {self.policy!r} needs a {role} model; set {role}.")
        return self

    @property
    def chosen_policy(self) -> PolicyName:
        return self.policy or next(
            name for name, roles in POLICY_ROLES.items() if all(getattr(self, r) for r in roles)
        )

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**self.model_dump(exclude_unset=True), **changes})
