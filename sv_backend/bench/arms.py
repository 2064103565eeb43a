"""Parses arms' names, such as `target`, `sd:3`, `sv:8x8/31` or `svip:8:0.5`."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from sv_backend.config import NGRAM, POLICY_ROLES, PolicyName, Settings
from sv_backend.errors import SetupError
from sv_backend.limits import MAX_TREE_NODES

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
_TREE_KINDS = ("sd", "confidence", "sv", "auto")  # the baselines are defined on chains
_NAME = re.compile(
    r"(?P<kind>[a-z]+)"
    r"(?::(?P<draft_length>[0-9]{1,2})"
    r"(?:x(?P<draft_width>[0-9]{1,2}))?"
    r"(?:/(?P<max_verify_tokens>[0-9]{1,6}))?"
    r"(?::(?P<threshold>[0-9]*\.?[0-9]+))?)?"
)
_COUPLED_ONLY = {
    "staged": "it would not be exact",
    "oracle": "the target's text is not known beforehand",
}


class ArmSpec(NamedTuple):
    kind: str
    settings: Settings
    options: tuple[float, ...] = ()  # for a baseline's constructor


def local_specs(names: list[str], base: Settings) -> dict[str, ArmSpec]:
    """With no names, every arm that the settings allow. `sd` stands for each of its lengths."""
    lengths = [f"sd:{length}" for length in range(1, base.draft_length + 1)]
    specs = {}
    for name, suffix in numbered(names or [kind for kind in KINDS if not _obstacle(kind, base)]):
        for each in lengths if name == "sd" else [name]:
            specs[each + suffix] = _parse(each, base)
    return specs


def numbered(names: list[str]) -> Iterator[tuple[str, str]]:
    """Each name, with the suffix that tells it from earlier mentions: `auto`, then `auto#2`."""
    mentions = Counter[str]()
    for name in names:
        mentions[name] += 1
        yield name, f"#{mentions[name]}" if mentions[name] > 1 else ""


def draft_nodes(settings: Settings) -> int:
    """The most that an arm drafts for one request in a step."""
    return settings.draft_length * settings.max_draft_width * settings.speculates


def settings_to_load(specs: Collection[ArmSpec]) -> Settings:
    """Settings that load every arm's models, and size their buffers for the largest drafts."""
    every = [spec.settings for spec in specs]
    largest = max(every, key=lambda one: one.max_draft_nodes)
    lacks_companion = any(len(one.roles) > len(largest.roles) for one in every)
    length, width = max(one.draft_length for one in every), largest.draft_width
    if width and largest.speculates:  # as many nodes, at that length
        width = min(-(-draft_nodes(largest) // length), MAX_TREE_NODES // length)
    return largest.replace(
        policy="sv" if lacks_companion else largest.policy,
        draft_length=length,
        draft_width=width,
        max_verify_tokens=None,
    )


def _parse(name: str, base: Settings) -> ArmSpec:
    found = _NAME.fullmatch(name)
    given = {key: text for key, text in found.groupdict().items() if text} if found else {}
    kind, threshold = given.pop("kind", ""), given.pop("threshold", None)
    if kind not in KINDS or (given and kind == "target") or (threshold and kind != "svip"):
        raise SetupError(
            f"There is no arm {name!r}; use {', '.join(KINDS)}, with a draft length as in sd:3, "
            "or a length, a width and a cap on verified tokens as in sd:8x8/31."
        )
    if obstacle := _obstacle(kind, base):
        raise SetupError(f"The arm {name} {obstacle}.")
    changes = {key: int(text) for key, text in given.items()}
    if kind not in _TREE_KINDS and changes.setdefault("draft_width", 1) != 1:
        raise SetupError(
            f"The arm {name} can only draft chains; give a width to {', '.join(_TREE_KINDS)} alone."
        )
    settings = base.replace(policy=KINDS[kind], **changes)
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
    """Each arm's `num_draft_tokens`: a server has one policy, but a request may cap its draft."""
    caps: dict[str, int | None] = {}
    for name, suffix in numbered(names or ["target", "server"]):
        if not (found := re.fullmatch(r"target|server(?::([0-9]{1,2}))?", name)):
            raise SetupError(
                f"A server has no arm {name!r}; use target, server, or a cap as in server:3."
            )
        caps[name + suffix] = 0 if name == "target" else int(found[1]) if found[1] else None
    return caps
