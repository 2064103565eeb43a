"""Our `target` policy against transformers' batched `generate`, interleaved.

    python benchmarks/against_transformers.py --prompts FILE

transformers runs once per dtype, because which is faster depends on the processor.
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
from rich.console import Console
from transformers import AutoModelForCausalLM

from sv_backend import SamplingParams
from sv_backend.bench.compare import Arm, Progress, Workload, as_prompts, compare, policy_arm
from sv_backend.bench.prompt_files import read_prompts
from sv_backend.bench.run import Run
from sv_backend.bench.table import table
from sv_backend.config import Settings
from sv_backend.loading import load_models
from sv_backend.logs import show_progress


class FirstToken:
    """A streamer that notes when prefill ends. `generate` calls it with the prompt first."""

    def __init__(self) -> None:
        self.times = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_arm(name: str, dtype: str, device: torch.device) -> Arm:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).to(device)

    def arm(prompts: list, params: list[SamplingParams], concurrency: int, _: Progress) -> Run:
        run, new = Run(), params[0].max_tokens
        for low in range(0, len(prompts), concurrency):
            batch = prompts[low : low + concurrency]
            width, clock = max(map(len, batch)), FirstToken()
            ids = torch.tensor([[-1] * (width - len(p)) + p for p in batch], device=device)
            began = time.perf_counter()
            tokens = model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                max_new_tokens=new,
                do_sample=False,
                eos_token_id=None,
                streamer=clock,
            )
            run.outputs += tokens[:, width:].tolist()
            run.seconds += time.perf_counter() - began
            run.decode_seconds += clock.times[-1] - clock.times[1]
        run.tokens = run.target_tokens = len(prompts) * new
        run.decode_tokens = len(prompts) * (new - 1)
        run.model_seconds = {"target": run.seconds}
        return run

    return arm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--concurrency", nargs="+", type=int, default=[1, 8, 32])
    parser.add_argument("--max-characters", type=int, default=200, help="skip longer prompts")
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    show_progress()

    texts = [text for text in read_prompts(args.prompts) if len(text) <= args.max_characters]
    random.Random(0).shuffle(texts)
    settings = Settings(target=args.target, max_batch_size=max(args.concurrency), max_model_len=512)
    loaded = load_models(settings)
    device = loaded.runtimes["target"].device
    arms = {f"transformers {d}": transformers_arm(args.target, d, device) for d in args.dtypes}
    arms["target"] = policy_arm(settings, loaded)
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
    workload = Workload(as_prompts(texts, loaded), params, args.concurrency, args.repeats)
    rows = compare(arms, workload, lambda _: None)
    if args.json:
        print(json.dumps({"results": rows}, indent=2))
    else:
        Console().print(table(rows))


if __name__ == "__main__":
    main()
