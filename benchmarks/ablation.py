"""What each of auto's levers gives one request, by leaving it out.

    python benchmarks/ablation.py [--task chat|summarise|edit]

The first arm is the default, so a ratio below 1 is what the lever gains. Prompts are model-written.
"""

import argparse
from dataclasses import replace
from unittest.mock import patch

from rich.console import Console

from sv_backend import SamplingParams
from sv_backend.bench.compare import Workload, compare
from sv_backend.bench.local import as_prompts, policy_arm, warm_up
from sv_backend.bench.table import table
from sv_backend.config import Settings
from sv_backend.models.checkpoint import Checkpoint
from sv_backend.policies.auto.policy import Auto
from sv_backend.policies.base import PolicyContext
from sv_backend.prompt_files.reading import default_prompts
from sv_backend.runtimes.pytorch.cpu import merged_linear
from sv_backend.runtimes.pytorch.load import load
from sv_backend.startup.loading import Loaded, load_models
from sv_backend.system.logs import show_progress

NEWS = [
    "The town council voted on Tuesday to close Harbour Road to cars for six months from April. "
    "Traders fear that they will lose customers, but the council says that the old sea wall must "
    "be rebuilt before the winter storms. A free bus will run every ten minutes from the station.",
    "Researchers at a Danish university have found that honey bees fly further for food in cities "
    "than in farmland. The team tracked forty hives over two summers. They advise planting lime "
    "trees and clover along streets, because both flower in July, when food is hardest to find.",
]
CODE = [
    "def mean(xs):\n    total = 0\n    for x in xs:\n        total += x\n    return total / len(xs)"
    "\n\ndef spread(xs):\n    m = mean(xs)\n    return sum((x - m) ** 2 for x in xs) / len(xs)",
    "def read_rows(path):\n    with open(path) as file:\n        lines = file.readlines()\n"
    "    return [line.strip().split(',') for line in lines if line.strip()]",
]
TASKS = {
    "chat": default_prompts(),
    "summarise": [f"{ask}\n\n{text}" for ask in ("Summarise:", "Key points:") for text in NEWS],
    "edit": [
        f"{ask} Reply with the code only.\n\n```python\n{code}\n```"
        for ask in ("Add type hints.", "Add a one-line docstring to each function.")
        for code in CODE
    ],
}


def without_lookup(context: PolicyContext) -> Auto:
    policy = Auto(context)
    policy.planner._lookup_depths = lambda table, slots, *_: 0 * slots
    return policy


def with_draft(settings: Settings, loaded: Loaded, dtype: str) -> Loaded:
    """The same target, with the draft loaded afresh."""
    old = loaded.runtimes["draft"]
    draft = load(Checkpoint("draft", settings.draft), dtype, old.device, old.info.max_tokens)
    draft.allocate(loaded.blocks)
    curves = {"target": loaded.curves["target"]}
    warm_up(replace(loaded, runtimes={"draft": draft}))
    return replace(loaded, runtimes=loaded.runtimes | {"draft": draft}, curves=curves)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for role, size in (("target", "1.7B"), ("draft", "135M")):
        parser.add_argument(f"--{role}", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    parser.add_argument("--task", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=4)
    args = parser.parse_args()
    show_progress()

    settings = Settings(target=args.target, draft=args.draft, max_batch_size=1, device="cpu")
    loaded = load_models(settings)
    warm_up(loaded)
    arms = {
        "auto": policy_arm(settings, loaded),
        "no lookup": policy_arm(settings, loaded, without_lookup),
        "ngram alone": policy_arm(settings.replace(draft="ngram"), loaded),
        "target": policy_arm(settings.replace(policy="target"), loaded),
    }
    with patch.object(merged_linear, "GROUPS", ()):
        unfused = with_draft(settings, loaded, "auto")
    others = {
        "no siblings": policy_arm(settings, loaded, lambda k: Auto(replace(k, use_siblings=False))),
        "no early stop": policy_arm(
            settings, loaded, lambda context: Auto(replace(context, may_stop_early=False))
        ),
        "unfused draft": policy_arm(settings, unfused),
        "16-bit draft": policy_arm(settings, with_draft(settings, loaded, "bfloat16")),
    }
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
    for task in args.task:
        requests = 2 if task == "chat" else 1
        workload = Workload(as_prompts(TASKS[task], loaded), params, [1], args.repeats, requests)
        rows = compare(arms | others if task == "chat" else arms, workload, lambda _: None)
        Console(width=140).print(task, table(rows))


if __name__ == "__main__":
    main()
