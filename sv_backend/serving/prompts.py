"""Turns a caller's prompt into a valid request, or refuses it."""

import operator
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError

from sv_backend.errors import RequestError, first_line
from sv_backend.loading import Loaded
from sv_backend.request import Request, SamplingParams

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class PromptReader:
    def __init__(self, loaded: Loaded) -> None:
        self.tokenizer = loaded.tokenizer
        self._eos_ids = loaded.eos_ids
        self._max_len = loaded.max_len
        self._vocab_size = loaded.runtimes["target"].spec.vocab_size
        # No longer text can fit, so it is refused before the tokenizer spends time on it.
        self._max_characters = self._max_len * max(map(len, self.tokenizer.get_vocab()))

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {type(params).__name__}.")
        ids = self._encode(prompt, special=True) if isinstance(prompt, str) else _integers(prompt)
        if not ids:
            raise RequestError("The prompt is empty; give at least one token.")
        if len(ids) >= self._max_len:
            raise self._too_long(f"{len(ids)} tokens")
        for name, values in (("The prompt", ids), ("stop_token_ids", params.stop_token_ids)):
            if (
                bad := next((i for i in values if not 0 <= i < self._vocab_size), None)
            ) is not None:
                raise RequestError(
                    f"{name} holds the token id {bad}; use ids from 0 to {self._vocab_size - 1}."
                )
        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else self._eos_ids
        )
        return Request(ids, params, seed, stop_ids)

    def render(self, conversation: Conversation) -> list[int]:
        """The chat template's tokens, ready for the assistant's turn."""
        if not self.tokenizer.chat_template:
            raise RequestError("The target has no chat template; pass plain prompts instead.")
        if (
            not isinstance(conversation, Sequence)
            or not conversation
            or not all(
                isinstance(message, Mapping)
                and all(isinstance(message.get(key), str) for key in ("role", "content"))
                for message in conversation
            )
        ):
            raise RequestError(
                'A conversation is a list of messages such as {"role": "user", "content": "Hi"}.'
            )
        try:
            text = self.tokenizer.apply_chat_template(
                list(conversation), add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise RequestError(
                f"The chat template refused the messages ({first_line(error)}); check their roles."
            ) from None
        return self._encode(text, special=False)

    def _encode(self, text: str, special: bool) -> list[int]:
        if len(text) > self._max_characters:
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The prompt is not valid Unicode at character {error.start}; send UTF-8 text."
            ) from None
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=special, verbose=False)
        return ids

    def _too_long(self, size: str) -> RequestError:
        return RequestError(
            f"The prompt has {size}, but max_model_len is {self._max_len} tokens, output included; "
            f"shorten it to at most {self._max_len - 1} tokens, or raise max_model_len."
        )


def _integers(prompt: Any) -> list[int]:
    try:
        if isinstance(prompt, bytes):
            raise TypeError
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise RequestError(
            "A prompt is a string or a list of token ids; for messages, use chat."
        ) from None
