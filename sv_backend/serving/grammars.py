"""Compiles JSON schemas, regular expressions and grammars with llguidance."""

import re
from functools import cached_property, lru_cache
from typing import Any

from sv_backend.errors import RequestError, first_line
from sv_backend.request import GUIDES, SamplingParams
from sv_backend.sampling.constraints import Guide

# One line of JSON: given free white space, a model can fill its whole budget with it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses once per chained rule, past the end of the stack, and compiles a pattern in
# quadratic time.
_MAX_RULES, _MAX_REFERENCES, _MAX_PATTERN = 1000, 200, 4096
_PATTERN = re.compile(r'"pattern"\s*:\s*"((?:[^"\\]|\\.)*)"')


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
            _check_size(name, text)
            if name == "guided_json":
                grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
            else:
                grammar = grammar_from(name.removeprefix("guided_"), text)
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
            trial = matcher.deep_copy()
            if not any(trial.compute_bitmask()) or trial.is_error():
                raise ValueError(trial.get_error() or "it matches nothing")
        except ValueError as error:
            reason = first_line(" ".join(str(error).split())[:300])
            raise RequestError(f"{name} is not usable ({reason}); fix or simplify it.") from None
        return matcher


def _check_size(name: str, text: str) -> None:
    if name == "guided_grammar":
        patterns, rules = text.split("\n"), text.count("::=")
        if max(rules, sum(":" in line for line in patterns)) > _MAX_RULES:
            raise ValueError(f"it has more than {_MAX_RULES} rules")
    else:
        patterns = _PATTERN.findall(text) if name == "guided_json" else [text]
    if text.count("$ref") > _MAX_REFERENCES:
        raise ValueError(f"it has more than {_MAX_REFERENCES} references")
    if max(map(len, patterns), default=0) > _MAX_PATTERN:
        raise ValueError(f"a pattern or line has more than {_MAX_PATTERN} characters")
