"""How often a greedy 16-bit token is not the one that transformers picks in float32.

python -m benchmarks.agreement --prompts question.jsonl
"""

import argparse

import torch
from transformers import AutoModelForCausalLM

from benchmarks.arguments import add_models, add_prompts, short_prompts
from sv_backend import LLM, SamplingParams
from sv_backend.prompt_files.reading import as_messages

Tokens = list[list[int]]


def generate(args: argparse.Namespace) -> tuple[Tokens, Tokens]:
    entries = short_prompts(args)[: args.requests]
    llm = LLM(args.target, draft=args.draft)
    prompts = [llm.apply_chat_template(as_messages(entry)) for entry in entries]
    params = SamplingParams(max_tokens=args.max_tokens, temperature=0, ignore_eos=True)
    return prompts, [output.token_ids for output in llm.generate(prompts, params)]


@torch.no_grad()
def transformers_logits(
    name: str, dtype: torch.dtype, prompts: Tokens, outputs: Tokens
) -> torch.Tensor:
    """Teacher-forced: a row for each output token, given the text before it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    rows = [
        model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
        for prompt, output in zip(prompts, outputs, strict=True)
    ]
    return torch.cat(rows).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_prompts(parser)
    add_models(parser, "target", "draft")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    prompts, outputs = generate(args)
    in_bfloat16 = transformers_logits(args.target, torch.bfloat16, prompts, outputs)
    picks = {
        "ours": torch.tensor(outputs).flatten(),
        "transformers in bfloat16": in_bfloat16.argmax(1),
    }
    exact = transformers_logits(args.target, torch.float32, prompts, outputs)
    for name, tokens in picks.items():
        gaps = exact.amax(1) - exact.gather(1, tokens[:, None])[:, 0]
        print(f"{name}: {(gaps > 0).sum()} of {len(gaps)} differ, by at most {gaps.max():.3f} nats")


if __name__ == "__main__":
    main()
