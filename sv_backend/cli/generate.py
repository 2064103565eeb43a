"""`sv generate`."""

import json
import logging
import sys
import time
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from sv_backend.cli.options import Chat, Json, PromptFile, options
from sv_backend.config import SERVER_ONLY, Settings
from sv_backend.errors import GenerationError, SetupError, first_line
from sv_backend.prompt_files.reading import Entry, as_messages, as_text, read_prompts
from sv_backend.request import SamplingParams
from sv_backend.serving.output import Output
from sv_backend.system.terminal import printable

log = logging.getLogger(__name__)

_PLAIN_MAX_TOKENS = 256
_SAMPLING = "Sampling (the target's generation_config.json replaces these defaults)"
_SHOWN = {"max_tokens": f"{_PLAIN_MAX_TOKENS}; for a chat, to the end of its turn"}


def _template_option(help: str, *names: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Chat template", show_default=False)


@options("sampling", SamplingParams, _SAMPLING, skip=("logit_bias",), shown=_SHOWN)
@options("settings", Settings, "Engine", skip=SERVER_ONLY)
def generate(
    prompt: Annotated[list[str] | None, typer.Argument(help="One or more prompts.")] = None,
    *,
    prompt_file: PromptFile = None,
    chat: Chat = False,
    as_json: Json = False,
    tools: Annotated[str | None, _template_option("A JSON list of OpenAI-style tools.")] = None,
    chat_template_kwargs: Annotated[
        str | None, _template_option("A JSON object of the template's own variables.")
    ] = None,
    continue_final_message: Annotated[
        bool,
        _template_option("Go on writing the last message.", "--continue-final-message"),
    ] = False,
    no_generation_prompt: Annotated[
        bool, _template_option("Do not open the assistant's turn.", "--no-add-generation-prompt")
    ] = False,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Complete prompts. A single one is streamed as it is written.

    Conversations in a file always go through the chat template.
    """
    texts: list[Entry] = [*(prompt or [])]
    if prompt_file:
        texts += read_prompts(prompt_file, all_turns=continue_final_message)
    if not texts:
        raise SetupError("No prompt was given; pass one as an argument, or use --prompts FILE.")
    templated = [chat or not isinstance(text, str) for text in texts]
    add_generation_prompt = not (continue_final_message or no_generation_prompt)
    if not any(templated) and (tools or chat_template_kwargs or not add_generation_prompt):
        raise SetupError("The chat template's options apply only to chats; add --chat.")
    template_options = {
        "tools": _parse("--tools", tools),
        "chat_template_kwargs": _parse("--chat-template-kwargs", chat_template_kwargs),
        "continue_final_message": continue_final_message,
        "add_generation_prompt": add_generation_prompt,
    }
    asked = SamplingParams(**sampling)
    Settings(**settings)  # refuse a bad one before the slow import

    from sv_backend.serving.llm import LLM

    with LLM(**settings) as llm:
        defaults = {"max_tokens": _PLAIN_MAX_TOKENS, **llm.sampling_defaults}
        params = [asked if is_chat else asked.with_defaults(defaults) for is_chat in templated]
        prompts = [
            llm.apply_chat_template(as_messages(text), **template_options)
            if is_chat
            else as_text(text)
            for text, is_chat in zip(texts, templated, strict=True)
        ]
        began = time.perf_counter()
        if len(prompts) == 1 and not as_json:
            outputs = []
            for delta in llm.stream(prompts, params):
                _write(delta.text + "\n" * delta.final)
                outputs.append(delta)
        else:
            try:
                outputs = llm.generate(prompts, params)
            except GenerationError as error:  # the other prompts did finish
                _print(texts, error.outputs, as_json)
                raise
            _print(texts, outputs, as_json)
        seconds = time.perf_counter() - began

    total = Output.join(outputs)
    tokens = len(total.token_ids)
    log.info(
        "%d tokens in %.1f s (%.1f tokens/s); drafted %d, verified %d, accepted %d",
        tokens,
        seconds,
        tokens / seconds,
        total.drafted,
        total.verified,
        total.accepted,
    )


def _parse(option: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{option} is not valid JSON ({first_line(error)}); fix it.") from None


def _print(prompts: list[Entry], outputs: Sequence[Output], as_json: bool) -> None:
    pairs = zip(prompts, outputs, strict=True)
    if as_json:
        print(json.dumps([_record(prompt, output) for prompt, output in pairs]))
    else:
        _write("\n".join(_paragraph(prompt, output) for prompt, output in pairs))


def _record(prompt: Entry, output: Output) -> dict[str, Any]:
    """It has the key "error" only if the prompt failed."""
    record = {"prompt": prompt, **vars(output)}
    if error := record.pop("error"):
        record["error"] = str(error)
    return record


def _paragraph(prompt: Entry, output: Output) -> str:
    error = f"[error: {output.error}]\n" if output.error else ""
    return f">>> {as_text(prompt)}\n{output.text}\n{error}"


def _write(text: str) -> None:
    """A terminal would act on the escape codes in a text; a pipe gets it exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
