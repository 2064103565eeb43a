"""The command-line arguments that the scripts share. It imports nothing heavy."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from sv_backend.prompt_files.reading import Entry, as_text, default_prompts, read_prompts

_SIZES = {"target": "1.7B", "draft": "135M", "companion": "360M"}
MODELS = {role: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for role, size in _SIZES.items()}


def add_models(parser: ArgumentParser, *roles: str) -> None:
    for role in roles:
        parser.add_argument(f"--{role}", default=MODELS[role], help="default: %(default)s")


def chosen_models(args: Namespace) -> dict[str, str]:
    return {role: getattr(args, role) for role in MODELS if role in args}


def add_prompts(parser: ArgumentParser) -> None:
    parser.add_argument("--prompts", type=Path, help="default: the built-in, model-written set")
    parser.add_argument("--max-characters", type=int, default=200, help="skip longer prompts")


def short_prompts(args: Namespace) -> list[Entry]:
    entries = read_prompts(args.prompts) if args.prompts else default_prompts()
    if short := [entry for entry in entries if len(as_text(entry)) <= args.max_characters]:
        return short
    sys.exit(
        f"error: No prompt has at most {args.max_characters} characters; raise --max-characters."
    )
