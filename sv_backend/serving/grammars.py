"""Compiles JSON schemas, regular expressions and grammars with llguidance."""

from functools import cached_property, lru_cache
from typing import Any

from sv_backend.errors import RequestError, first_line
from sv_backend.request import GUIDES, SamplingParams
from sv_backend.sampling.constraints import Guide

# One line of JSON: given free white space, a model can fill its whole budget with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._compiled = lru_cache(64)(self._compile)

    def guide(self, params: SamplingParams) -> Guide | None:
        for name in GUIDES:
            if (text := getattr(params, name)) is not None:
                return Guide(self._compiled(name, text, params.cache_salt), self._vocab_size)
        return None

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        if not self._eos_ids:
            raise RequestError("The target has no end-of-sequence token, so it cannot be guided.")
        width = max(self._vocab_size, len(self._tokenizer))
        return from_tokenizer(self._tokenizer, width, sorted(self._eos_ids))

    def _compile(self, name: str, text: str, salt: str | None) -> Any:
        """`salt` only keys the cache: a quick answer would tell one tenant of another's schema."""
        from llguidance import LLMatcher, LLParserLimits, grammar_from

        vocabulary, limits = self._vocabulary, LLParserLimits(verbose_errors=False)
        try:
            if name == "guided_json":
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
            else:
                grammar = grammar_from(name.removeprefix("guided_"), text)
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except ValueError as error:
            reason = first_line(" ".join(str(error).split())[:300])
            raise RequestError(f"{name} is not usable ({reason}); fix or simplify it.") from None
        return matcher
