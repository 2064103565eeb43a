"""`sv calibrate`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from sv_backend.cli.options import Chat, Json, PromptFile, options, require_distinct
from sv_backend.config import NGRAM, SERVER_ONLY, Settings
from sv_backend.errors import SetupError
from sv_backend.prompt_files.reading import Entry, default_prompts, read_prompts
from sv_backend.request import SamplingParams
from sv_backend.system.files import write_atomically
from sv_backend.system.terminal import printable

MIN_PROMPTS = 2  # one to learn from, one to hold out

Requests = Annotated[int, typer.Option(min=MIN_PROMPTS, help="Use at most this many prompts.")]
sampling_options = options(
    "sampling",
    SamplingParams,
    "Sampling",
    skip=("logit_bias", "logprobs", "stop", "cache_salt", "num_draft_tokens"),
    max_tokens=80,
    temperature=0.8,
)


def read_entries(prompt_file: Path | None) -> list[Entry]:
    entries = read_prompts(prompt_file) if prompt_file else default_prompts()
    if len(entries) < MIN_PROMPTS:
        raise SetupError(f"{prompt_file} has one prompt, so none can be held out; give more.")
    return entries


@sampling_options
@options(
    "settings",
    Settings,
    "Engine",
    skip=(*SERVER_ONLY, "companion", "policy", "profile", "max_queue_size"),
)
def calibrate(
    *,
    companion: Annotated[
        list[str] | None, typer.Option(help="A companion to judge. Repeat it to rank several.")
    ] = None,
    prompt_file: PromptFile = None,
    requests: Requests = 48,
    chat: Chat = True,
    output: Annotated[Path, typer.Option(help="The profile to write.")] = Path("sv-profile.json"),
    trace: Annotated[
        Path | None, typer.Option(help="Also write a trace, for `sv bench --gpu --trace`.")
    ] = None,
    as_json: Json = False,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Find out what predicts acceptance for your models and prompts, and which helpers pay."""
    names, params = list(dict.fromkeys(companion or ())), SamplingParams(**sampling)
    chosen = Settings(**settings, companion=names[0] if names else None)
    for name in names[1:]:
        chosen.replace(companion=name)  # validates each extra companion
    if names[1:] and settings.get("tensor_parallel", 1) > 1:
        raise SetupError("Several companions cannot be ranked with tensor_parallel; give one.")
    if chosen.draft in (None, NGRAM):
        raise SetupError("There is no draft model to calibrate; use --draft with one.")
    require_distinct(prompt_file, output, trace)
    entries = read_entries(prompt_file)

    from sv_backend.calibration import display, run, saving
    from sv_backend.calibration.corpus import Corpus

    for path in filter(None, (output, trace)):
        saving.check_file(path)
    result = run.calibrate(chosen, names[1:], Corpus(entries, params, requests, chat))
    try:
        write_atomically(output, result.profile.model_dump_json() + "\n")
        if trace:
            write_atomically(trace, result.trace.to_json())
    finally:  # a full disk must not cost the report too
        if as_json:
            print(json.dumps({**result.report, "profile": str(output)}, indent=2))
        else:
            display.show(result.report)
    if not as_json:
        print(printable(f"Wrote {output}. Pass it as --profile for a warm start."))
