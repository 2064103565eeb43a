"""Turns a caller's prompt into a valid request, or refuses it."""

import operator
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import TemplateError

from sv_backend.errors import RequestError, first_line
from sv_backend.loading import Loaded
from sv_backend.request import Request, SamplingParams
from sv_backend.sampling.constraints import Constraints
from sv_backend.sampling.noise import derive
from sv_backend.serving.grammars import Grammars

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 32


class PromptReader:
    def __init__(self, loaded: Loaded, draft_length: int = 0) -> None:
        self._draft_length = draft_length
        self.tokenizer = loaded.tokenizer
        self._eos_ids = loaded.eos_ids
        self._max_len = loaded.max_len
        self._vocab_size = loaded.runtimes["target"].spec.vocab_size
        self._grammars = Grammars(self.tokenizer, self._vocab_size, self._eos_ids)

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Expected SamplingParams, not {type(params).__name__}.")
        ids = self._encode(prompt, special=True) if isinstance(prompt, str) else _integers(prompt)
        if not ids:
            raise RequestError("The prompt is empty; give at least one token.")
        if len(ids) >= self._max_len:
            raise self._too_long(f"{len(ids)} tokens")
        self._check_ids("The prompt", ids)
        self._check_ids("stop_token_ids", params.stop_token_ids)
        self._check_ids("logit_bias", params.logit_bias or ())
        if (params.num_draft_tokens or 0) > self._draft_length:
            raise RequestError(
                f"num_draft_tokens={params.num_draft_tokens} exceeds the engine's draft_length; "
                f"use at most {self._draft_length}, or leave it out."
            )

        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        guide = self._grammars.guide(params)
        ends = self._eos_ids if guide or not params.ignore_eos else ()  # a grammar ends with one
        request = Request(ids, params, seed, frozenset(params.stop_token_ids).union(ends))
        if guide or params.logit_bias or params.bad_words:
            # A word has other tokens after a space than at the start of a line.
            words = {*params.bad_words, *(" " + w for w in params.bad_words if not w[0].isspace())}
            banned = [phrase for word in words if (phrase := self.word_ids(word))]
            self._check_ids("bad_words", [token for phrase in banned for token in phrase])
            rules = params.logit_bias or {}, banned, guide, request.stop_ids
            request.constraints = Constraints(self._vocab_size, *rules)
        return request

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (bad := next((i for i in ids if not 0 <= i < self._vocab_size), None)) is not None:
            raise RequestError(
                f"{name} holds the token id {bad}; use ids from 0 to {self._vocab_size - 1}."
            )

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

    def check_size(self, size: int, unit: str) -> None:
        """Refuses a huge input before any time is spent on it."""
        if size > self._max_len * _CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{size} {unit}")

    def word_ids(self, word: str) -> list[int]:
        return self._encode(word, special=False)

    def _encode(self, text: str, special: bool) -> list[int]:
        self.check_size(len(text), "characters")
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


def sibling(first: Request, number: int) -> Request:
    """Another sequence for a request that has not started, with noise of its own."""
    seed = int(derive(np.array([first.seed], np.uint64), number)[0])
    constraints = first.constraints and first.constraints.fork()
    return Request(first.prompt, first.params, seed, first.stop_ids, constraints)


def _integers(prompt: Any) -> list[int]:
    try:
        if isinstance(prompt, bytes):
            raise TypeError
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise RequestError(
            "A prompt is a string or a list of token ids; for messages, use chat."
        ) from None
