"""How often a greedy 16-bit token is not the one that transformers picks in float32.

python benchmarks/agreement.py --prompts question.jsonl
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from sv_backend import LLM, SamplingParams
from sv_backend.prompt_files.reading import as_text, default_prompts, read_prompts

Tokens = list[list[int]]


def generate(args: argparse.Namespace) -> tuple[Tokens, Tokens]:
    texts = map(as_text, read_prompts(args.prompts) if args.prompts else default_prompts())
    short = [text for text in texts if len(text) < args.max_characters][: args.requests]
    llm = LLM(args.target, draft=args.draft)
    prompts = [llm.apply_chat_template([{"role": "user", "content": text}]) for text in short]
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
    return prompts, [output.token_ids for output in llm.generate(prompts, params)]


@torch.no_grad()
def stock_logits(name: str, dtype: torch.dtype, prompts: Tokens, outputs: Tokens) -> torch.Tensor:
    """A row for each output token, after the text that came before it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    rows = [
        model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    return torch.cat(rows).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path)
    for role, size in {"target": "1.7B", "draft": "135M"}.items():
        parser.add_argument(f"--{role}", default=f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    parser.add_argument("--max-characters", type=int, default=200, help="skip longer prompts")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    texts = generate(args)
    picks = {
        "ours": torch.tensor(texts[1]).flatten(),
        "transformers in bfloat16": stock_logits(args.target, torch.bfloat16, *texts).argmax(1),
    }
    exact = stock_logits(args.target, torch.float32, *texts)
    for name, tokens in picks.items():
        gaps = exact.amax(1) - exact.gather(1, tokens[:, None])[:, 0]
        print(f"{name}: {(gaps > 0).sum()} of {len(gaps)} differ, by at most {gaps.max():.3f} nats")


if __name__ == "__main__":
    main()
