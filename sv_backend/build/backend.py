"""What each runtime's builder provides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sv_backend.config import Role
from sv_backend.formats.manifest import Builder, BuiltModel, Limits
from sv_backend.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Job:
    """One model to build."""

    checkpoint: Checkpoint
    model: BuiltModel  # as it will be recorded, but for its files
    limits: Limits

    @property
    def role(self) -> Role:
        return self.checkpoint.role

    @property
    def usual_batch(self) -> int:
        return -(-self.limits.max_batch_size // 2)

    @property
    def usual_query(self) -> int:
        """New tokens per request in the calls that this role mostly makes."""
        depth = self.limits.draft_length
        # The target verifies a trimmed draft, the companion scores a whole one.
        return {"draft": 1, "companion": depth, "target": 1 + (depth + 1) // 2}[self.role]


class Backend(Protocol):
    builder: Builder
    revision: int  # raised when engines that were built before must not be reused

    def block_size(self, max_len: int, limits: Limits) -> int:
        """Cache positions per block of a model's cache."""

    def check(self, job: Job) -> None:
        """Refuse a model that cannot be built, before any work is done."""

    def build(self, job: Job, folder: Path, scratch: Path) -> None:
        """Write the engine into `folder`."""
