"""The whole GPU run: checks, our policies, then transformers, all inside a time limit."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

import torch

from sv_backend.bench.gpu.peers import time_transformers
from sv_backend.bench.gpu.policies import time_policies
from sv_backend.bench.gpu.shapes import Case, measure_roofline
from sv_backend.formats.trace import Trace
from sv_backend.runtimes.memory import release_memory
from sv_backend.system.files import write_atomically
from sv_backend.system.logs import describe

log = logging.getLogger(__name__)

CASES = (Case("32B", (1, 32, 128)), Case("14B", (1, 32, 256)))
_TOTAL_SECONDS = 450
_CHECK_SECONDS = 210
_LABEL = (
    "Replayed: random weights; predictions and verdicts from a trace ({}). "
    "Decoding only. transformers ran after our arms, not between them."
)


class _OutOfTime(BaseException):
    """Not an Exception, so that no library swallows it."""


def run(
    cases: tuple[Case, ...],
    trace: Trace,
    device: torch.device,
    checks: Path | None,
    output: Path,
    seconds: int = _TOTAL_SECONDS,
) -> dict[str, Any]:
    """The report is saved after every row, and stage failures go into it: `ok` sums them up."""
    began = time.monotonic()
    report: dict[str, Any] = {
        "label": _LABEL.format(trace.source),
        "ok": False,  # until every stage is done
        "stages": {},
        "rows": [],
    }
    report["versions"] = {name: version(name) for name in ("torch", "transformers", "triton")}
    report["device"] = torch.cuda.get_device_name(device)

    def save() -> None:
        _add_ratios(report["rows"])
        report["seconds"] = round(time.monotonic() - began)
        write_atomically(output, json.dumps(report, indent=1))

    def stage(name: str, rows: Callable[[], Iterator[dict[str, Any]]]) -> None:
        log.info("%s", name)
        report["stages"][name] = "cut short"  # by the time limit or a crash, unless replaced below
        save()
        try:
            for row in rows():
                report["rows"].append(row)
                save()
            report["stages"][name] = "done"
        except Exception as error:
            report["stages"][name] = f"failed: {error}\n{describe(error)}"
        save()
        release_memory()

    def expire(*_: object) -> None:
        raise _OutOfTime

    save()  # an unwritable path fails now
    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        if checks:
            stage("Checks", partial(_run_tests, checks, output.with_suffix(".log")))
        roofline = measure_roofline(device)
        report["roofline"] = asdict(roofline)
        release_memory()
        for case in cases:
            stage(
                f"Our policies at {case.target}",
                partial(time_policies, case, trace, device, roofline),
            )
        for method, case in product(("generate_batch", "generate"), cases):
            stage(f"{method} at {case.target}", partial(time_transformers, method, case, device))
        report["ok"] = set(report["stages"].values()) <= {"done"}
    except _OutOfTime:
        log.warning("The limit of %d s has passed", seconds)
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)
        save()
    return report


def _run_tests(folder: Path, transcript: Path) -> Iterator[dict[str, Any]]:
    """pytest writes each result to `transcript` as it comes, so no crash can lose it."""
    command = [sys.executable, "-um", "pytest", "-v", "--tb=short", "--color=no", str(folder)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    with transcript.open("w") as file:
        try:
            status = subprocess.call(
                command, stdout=file, stderr=file, env=environment, timeout=_CHECK_SECONDS
            )
            fault = status and f"pytest ended with status {status}"
        except subprocess.TimeoutExpired:
            fault = f"pytest did not end in {_CHECK_SECONDS} s"
    text = transcript.read_text(errors="replace")
    outcomes = Counter(re.findall(r"::.* (PASSED|FAILED|ERROR|SKIPPED)\b", text))
    yield {"arm": "checks", **{outcome.lower(): count for outcome, count in outcomes.items()}}
    if fault:
        raise RuntimeError(f"{fault}; {transcript} ends with:\n{text[-8000:]}")


def _add_ratios(rows: list[dict[str, Any]]) -> None:
    timed = [row for row in rows if "tokens_per_second" in row]
    rates = {(row["shape"], row["batch"], row["arm"]): row["tokens_per_second"] for row in timed}
    for row in timed:
        row["against"] = {
            other: row["tokens_per_second"] / rate
            for other in ("target", "sd", "transformers generate", "transformers generate_batch")
            if other != row["arm"] and (rate := rates.get((row["shape"], row["batch"], other)))
        }
