"""What a checkpoint says about generating, as `SamplingParams` fields."""

import logging
import reprlib
from typing import Any

from sv_backend.errors import RequestError
from sv_backend.request import SamplingParams

log = logging.getLogger(__name__)

# From transformers' names to ours.
_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "suppress_tokens": "logit_bias",
    "skip_special_tokens": "skip_special_tokens",
}
# These change transformers' output but are not applied. Each has a value that turns it off.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,  # as min_tokens, it would refuse each request with a lower max_tokens
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "force_words_ids": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
}
# Older releases of transformers wrote their own defaults into every config.json.
_LIBRARY_DEFAULTS = (("do_sample", False), ("top_k", 50))
_BANNED = -1e4  # the lowest logit bias


def from_model_config(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints from before generation_config.json keep its values in config.json."""
    names = config.keys() & {*_FIELDS, *_UNSUPPORTED, "do_sample"}
    return {n: config[n] for n in sorted(names) if (n, config[n]) not in _LIBRARY_DEFAULTS}


def sampling_defaults(generation: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    """Values that no request could carry are logged and left out: the model can still serve."""
    stated = {name: value for name, value in generation.items() if value is not None}
    if stated.get("do_sample") is False:
        stated["temperature"] = 0
    defaults: dict[str, Any] = {}
    for name, field in _FIELDS.items():
        if name not in stated:
            continue
        try:
            value = _translate(name, stated[name], vocab_size)
            params = SamplingParams(**{field: value})
        except (RequestError, TypeError):
            _ignore(name, stated[name], "is not valid", "correct generation_config.json")
        else:
            defaults[field] = getattr(params, field)
    for name, off in _UNSUPPORTED.items():
        if stated.get(name, off) != off:
            _ignore(name, stated[name], "is not supported", "use the sampling parameters")
    return defaults


def _translate(name: str, value: Any, vocab_size: int) -> Any:
    if name == "suppress_tokens":
        return {token: _BANNED for token in value if token < vocab_size} or None
    if name == "top_p" and value == 0:  # transformers always keeps the likeliest token
        return 1e-6
    return value


def _ignore(name: str, value: Any, fault: str, remedy: str) -> None:
    setting = f"{name}={reprlib.repr(value)}"
    log.warning("The target's default %s %s, and is ignored; %s.", setting, fault, remedy)
