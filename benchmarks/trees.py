"""Tokens per pass of the target for each shape of draft, as if its rows were free.

    python -m benchmarks.trees [--arms sd:8 sd:8x8/31 sv:8x8/31] [--temperature 0 0.8]

It is a count and not a time, so it holds on any device. One request runs at a time.
"""

import argparse
from dataclasses import replace

import numpy as np

from benchmarks.arguments import add_models, add_prompts, chosen_models, short_prompts
from sv_backend import SamplingParams
from sv_backend.bench.arms import local_specs, settings_to_load
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.local import as_prompts, named_arm
from sv_backend.config import Settings
from sv_backend.policies.cost.curves import Curve
from sv_backend.startup.loading import load_models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_models(parser, "target", "draft", "companion")
    add_prompts(parser)
    parser.add_argument("--arms", nargs="+", default=["sd:8", "sd:8x8/31", "sv:8x8/31"])
    parser.add_argument("--temperature", type=float, nargs="+", default=[0, 0.8])
    parser.add_argument("--requests", type=int, default=20, help="spread evenly over the prompts")
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    specs = local_specs(args.arms, Settings(**chosen_models(args), max_batch_size=1))
    loaded = load_models(settings_to_load(specs.values()))
    loaded = replace(loaded, curves=dict.fromkeys(loaded.runtimes, Curve.flat()))
    entries = short_prompts(args)
    chosen = np.linspace(0, len(entries), args.requests, endpoint=False).astype(int)
    prompts = as_prompts([entries[index] for index in chosen], loaded)
    for temperature in args.temperature:
        params = SamplingParams(max_tokens=args.max_tokens, temperature=temperature)
        arms = {name: named_arm(spec, loaded) for name, spec in specs.items()}
        for row in compare(arms, Workload(prompts, params, [1], 1, len(prompts), slice_seconds=0)):
            tokens = row["tokens_per_target_pass"] or 0
            rows = tokens * (row["target_tokens_per_token"] or 0)
            print(
                f"temperature {temperature}, {row['arm']}: {tokens:.2f} tokens a pass, on "
                f"{rows:.1f} rows; {row['same_output']} of {row['requests']} outputs the same",
                flush=True,
            )


if __name__ == "__main__":
    main()
