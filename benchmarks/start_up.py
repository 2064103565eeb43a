"""What the start-up comparison adds to a start, from a fresh process to a ready `LLM`.

python -m benchmarks.start_up [--repeats N] [SETTING=VALUE ...]
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.arguments import MODELS


def start_once(settings: dict[str, str]) -> None:
    began, comparing = time.perf_counter(), []
    from sv_backend import LLM
    from sv_backend.runtimes.pytorch import load
    from sv_backend.startup import loading

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            entered = time.perf_counter()
            result = function(*arguments)
            comparing.append(time.perf_counter() - entered)
            return result

        return call

    load.record, loading.compare_all = timed(load.record), timed(loading.compare_all)
    LLM(**settings)
    print(json.dumps([time.perf_counter() - began, sum(comparing)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="SETTING=VALUE")
    parser.add_argument("--repeats", type=int, default=5, help="0 starts once, in this process")
    args = parser.parse_args()
    if not args.repeats:
        return start_once(MODELS | dict(pair.split("=", 1) for pair in args.settings))
    command = [sys.executable, "-m", "benchmarks.start_up", "--repeats=0", *args.settings]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(args.repeats)]
    added = [comparing / (total - comparing) for total, comparing in runs]
    total, comparing = map(median, zip(*runs, strict=True))
    print(f"{total:.1f} s, of which {comparing:.1f} s compare: {median(added):.1%} more", end=" ")
    print(f"({min(added):.1%} to {max(added):.1%})")


if __name__ == "__main__":
    main()
