"""A whole benchmark, in process or against a server, from names to a report."""

import logging
import platform
import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from sv_backend.bench.arms import ArmSpec, draft_nodes, settings_to_load
from sv_backend.bench.compare import Workload, compare_by_load
from sv_backend.bench.local import as_prompts, named_arm, record_short_passes
from sv_backend.bench.records import Memory, Report
from sv_backend.bench.remote import ServerArm
from sv_backend.bench.run import Arm
from sv_backend.bench.verdict import verdict
from sv_backend.prompt_files.reading import as_messages, as_text
from sv_backend.startup.loading import load_models
from sv_backend.system.terminal import printable

log = logging.getLogger(__name__)

OnLoad = Callable[[Report], None]  # given the report so far, after each load

_BY_ARM = "draft_length", "draft_width", "max_verify_tokens"  # settings that an arm's name sets


def local_report(
    specs: Mapping[str, ArmSpec], workload: Workload, chat: bool, on_load: OnLoad
) -> Report:
    settings = settings_to_load(specs.values())
    loaded, workload = load_models(settings), _shuffled(workload)
    record_short_passes(loaded)
    workload = replace(workload, prompts=as_prompts(workload.prompts, loaded, chat))
    # Largest drafts first: the cost curves are measured once, for the first arm that needs them.
    by_size = sorted(specs, key=lambda name: -draft_nodes(specs[name].settings))
    arms = {name: named_arm(specs[name], loaded) for name in by_size}

    drafting = {name: spec.settings for name, spec in specs.items() if spec.kind != "target"}
    by_arm = {key: {name: getattr(one, key) for name, one in drafting.items()} for key in _BY_ARM}
    device = loaded.runtimes["target"].device
    machine = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    memory: dict[str, Memory] = {
        role: Memory(
            weight_bytes=runtime.info.weight_bytes,
            cache_bytes_per_token=runtime.info.block_bytes // runtime.info.block_size,
        )
        for role, runtime in loaded.runtimes.items()
    }
    return _report(
        {name: arms[name] for name in specs},
        workload,
        on_load,
        subject=" + ".join(filter(None, (settings.target, settings.draft, settings.companion))),
        machine=torch.cuda.get_device_name(device) if device.type == "cuda" else machine,
        settings=settings.model_dump(mode="json", exclude={"policy"}) | by_arm,
        memory=memory,
    )


def server_report(
    address: str,
    model: str,
    caps: Mapping[str, int | None],
    workload: Workload,
    chat: bool,
    on_load: OnLoad,
) -> Report:
    arms = {name: ServerArm(address, model, cap) for name, cap in caps.items()}
    workload = _shuffled(workload)
    prompts = [as_messages(entry) if chat else as_text(entry) for entry in workload.prompts]
    workload = replace(workload, prompts=prompts)
    machine = f"Server {address}"
    return _report(arms, workload, on_load, subject=model, machine=machine, settings={}, memory={})


def _shuffled(workload: Workload) -> Workload:
    """A fixed shuffle, cut to the prompts that will be used."""
    entries = list(workload.prompts)
    random.Random(workload.params.seed or 0).shuffle(entries)
    del entries[workload.total_requests :]
    if len(entries) < (size := max(size for *_, size in workload.loads())):
        log.warning("A run takes %d prompts, so some repeat and hit the prefix cache.", size)
    return replace(workload, prompts=entries, labels=list(map(as_text, entries)))


def _report(
    arms: Mapping[str, Arm],
    workload: Workload,
    on_load: OnLoad,
    subject: str,
    machine: str,
    settings: dict[str, Any],
    memory: dict[str, Memory],
) -> Report:
    report = Report(
        version=1,
        subject=printable(subject),  # a file's name may hold bytes that JSON cannot
        machine=machine,
        prompts=printable(workload.source),
        settings=settings,
        sampling=workload.params.model_dump(mode="json", exclude_unset=True),
        memory=memory,
        results=[],
    )
    unfinished = len(list(workload.loads()))
    with tqdm(total=workload.total_tokens(len(arms)), unit="token", disable=None) as bar:
        for rows in compare_by_load(arms, workload, bar.update):
            report["results"] = report["results"] + rows
            report["verdict"] = verdict(report["results"])
            unfinished -= 1
            on_load({**report, "unfinished_loads": unfinished} if unfinished else report)
    return report
