"""Reads arms' names, such as `target`, `sd:3` or `svip:8:0.5`."""

import re
from typing import NamedTuple

from sv_backend.config import NGRAM, POLICY_ROLES, PolicyName, Settings
from sv_backend.errors import SetupError

# Each kind of arm, and the policy whose models it runs on.
KINDS: dict[str, PolicyName] = {
    "target": "target",
    "sd": "sd",
    "confidence": "confidence",
    "sv": "sv",
    "auto": "auto",
    "svip": "sd",
    "smartspec": "sd",
    "staged": "sv",
    "oracle": "sd",
}
_NAME = re.compile(r"([a-z]+)(?::([0-9]{1,2})(?::([0-9]*\.?[0-9]+))?)?")
_COUPLED_ONLY = {
    "staged": "it would not be exact",
    "oracle": "the target's text is not known beforehand",
}


class ArmSpec(NamedTuple):
    kind: str
    settings: Settings
    options: tuple[float, ...] = ()  # for a rival's constructor


def local_specs(names: list[str], base: Settings) -> dict[str, ArmSpec]:
    """With no names, every arm that the settings allow. `sd` stands for each of its lengths."""
    specs = {}
    for name in names or [kind for kind in KINDS if not _obstacle(kind, base)]:
        lengths = range(1, base.draft_length + 1)
        for each in [f"sd:{length}" for length in lengths] if name == "sd" else [name]:
            specs[each] = _info(each, base)
    return specs


def _info(name: str, base: Settings) -> ArmSpec:
    found = _NAME.fullmatch(name)
    kind, length, threshold = found.groups() if found else ("", None, None)
    if kind not in KINDS or (length and kind == "target") or (threshold and kind != "svip"):
        raise SetupError(
            f"There is no arm {name!r}; use {', '.join(KINDS)}, or add a draft length as in sd:3."
        )
    if obstacle := _obstacle(kind, base):
        raise SetupError(f"The arm {name} {obstacle}.")
    settings = base.replace(policy=KINDS[kind], draft_length=int(length or base.draft_length))
    return ArmSpec(kind, settings, (float(threshold),) if threshold else ())


def _obstacle(kind: str, base: Settings) -> str | None:
    for role in ("draft", *POLICY_ROLES[KINDS[kind]]) if kind != "target" else ():
        if not getattr(base, role):
            return f"needs a {role} model; set {role}"
    if kind == "svip" and base.draft == NGRAM:
        return "needs a model's entropy; set draft to a model"
    if kind == "staged" and base.tensor_parallel > 1:
        return "reads the companion's logits on one rank; use tensor_parallel=1"
    if base.acceptance != "coupled" and kind in _COUPLED_ONLY:
        return f"cannot run under {base.acceptance}, where {_COUPLED_ONLY[kind]}; use coupled"
    return None


def server_caps(names: list[str]) -> dict[str, int | None]:
    """A server has one policy, but each request may cap its draft."""
    caps: dict[str, int | None] = {}
    for name in names or ["target", "server"]:
        if not (found := re.fullmatch(r"target|server(?::([0-9]{1,2}))?", name)):
            raise SetupError(
                f"A server has no arm {name!r}; use target, server, or a cap as in server:3."
            )
        caps[name] = 0 if name == "target" else int(found[1]) if found[1] else None
    return caps
