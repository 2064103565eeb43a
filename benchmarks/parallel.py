"""Memory per rank, and bytes exchanged per decoding step, as the kernel counts them.

python -m benchmarks.parallel --target T [--draft D --companion C] --tensor-parallel N

It takes any engine setting. The ranks must be on this host, and on CPUs.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import typer

from sv_backend import SamplingParams
from sv_backend.cli.options import options
from sv_backend.config import Settings
from sv_backend.engine.core import Engine
from sv_backend.parallel.executor import Executor
from sv_backend.serving.inputs.processor import InputProcessor
from sv_backend.startup.assembly import ACCEPTANCE, assemble
from sv_backend.startup.loading import Loaded, load_models

STEPS = 6
TOPICS = "tides", "sorting", "bread", "volcanoes", "chess", "vaccines", "bridges", "inflation"


def memory(process: psutil.Process) -> dict[str, int]:
    status = Path(f"/proc/{process.pid}/status").read_text()
    kib = dict(re.findall(r"(\w+):\s+(\d+) kB", status))
    return {"resident_mib": int(kib["VmRSS"]) >> 10, "peak_mib": int(kib["VmHWM"]) >> 10}


def begin_decoding(engine: Engine, loaded: Loaded) -> None:
    processor = InputProcessor(loaded)
    for seed, topic in enumerate(TOPICS):
        prompt = processor.render_chat([{"role": "user", "content": f"Explain {topic} in detail."}])
        params = SamplingParams(max_tokens=100, temperature=0.8, seed=seed, ignore_eos=True)
        engine.add(processor.make_request(prompt, params))
    while engine.counters.emitted_tokens < 3 * len(TOPICS):
        engine.step()


def traffic(
    engine: Engine, executor: Executor, processes: list[psutil.Process]
) -> dict[str, float]:
    """Per step: the bytes that all ranks write, by command, and the tokens that they are for."""
    totals, run_each = Counter[str](), executor.run_each

    def written() -> int:
        return sum(process.io_counters().write_chars for process in processes)

    def counted(command: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        before = written()
        results = run_each(command, arguments)
        totals[f"{command}_bytes"] += written() - before
        return results

    executor.run_each, counters = counted, engine.counters
    totals.subtract(target_tokens=counters.decode_tokens, drafted_tokens=counters.drafted)
    for _ in range(STEPS):
        engine.step()
    executor.run_each = run_each
    totals.update(target_tokens=counters.decode_tokens, drafted_tokens=counters.drafted)
    return {name: round(total / STEPS, 1) for name, total in totals.items()}


@options("settings", Settings, "Engine", device="cpu", max_batch_size=8, max_model_len=256)
def main(*, settings: dict[str, Any]) -> None:
    chosen = Settings(**settings)
    loaded = load_models(chosen)
    others = loaded.executor.processes if loaded.executor else []
    processes = [psutil.Process(), *(psutil.Process(other.pid) for other in others)]
    info = loaded.runtimes["target"].info
    report: dict[str, Any] = {
        "ranks": [memory(process) for process in processes],
        "target_kv_bytes_per_token_and_rank": info.block_bytes // info.block_size,
    }
    if loaded.executor and "draft" in chosen.roles:
        for acceptance in ACCEPTANCE:
            engine = assemble(chosen.replace(acceptance=acceptance), loaded)
            begin_decoding(engine, loaded)
            report[f"per_step_{acceptance}"] = traffic(engine, loaded.executor, processes)
    print(json.dumps(report))


if __name__ == "__main__":
    typer.run(main)
