"""Opening a Hugging Face checkpoint, and refusing one that cannot be served exactly."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from sv_backend.config import Role
from sv_backend.errors import SetupError, first_line
from sv_backend.manifest import Kind

ARCHITECTURES = (
    "llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2",
    "gpt_neox",
)  # fmt: skip


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def expand(name: str) -> str:
    return expanduser(name)  # unlike Path's, it leaves an unknown user as it is


class Checkpoint:
    kind: Kind = "model"
    feature_size = 0

    def __init__(self, role: Role, name: str) -> None:
        self.role = role
        self.name = expand(name)
        if self.name.startswith(("/", ".")) and not Path(self.name).is_dir():
            raise SetupError(f"{self} is not a folder; give a checkpoint's folder or a hub name.")
        with self._reading("config"):
            self.config: Any = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if self.config.model_type not in ARCHITECTURES:
            raise SetupError(
                f"{self} has the unsupported architecture {self.config.model_type!r}; "
                f"use one of: {', '.join(ARCHITECTURES)}."
            )
        # Older GPT-2 layers do not pass our cache on to the attention function.
        if self.config.model_type == "gpt2" and Version(transformers.__version__) < Version("5.17"):
            raise SetupError(f"{self} is a GPT-2; run: pip install 'transformers>=5.17'.")
        if getattr(self.config, "quantization_config", None):
            raise SetupError(f"{self} is quantised; use the 16- or 32-bit checkpoint.")
        if getattr(self.config, "use_bidirectional_attention", False):
            raise SetupError(f"{self} is not causal; use a text-generation model.")

    def __str__(self) -> str:
        return f"The {self.role} model {self.name!r}"

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the libraries raise many kinds for a missing or broken file
            raise SetupError(
                f"{self} has no readable {part} ({first_line(error)}); check the hub name or "
                "folder, and for a gated model run `hf auth login`."
            ) from error

    @property
    def layers(self) -> int:
        return int(self.config.num_hidden_layers)

    @property
    def max_len(self) -> int:
        config = self.config.to_dict()
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}  # 5.x, 4.57
        if rope.get("rope_type", rope.get("type")) == "longrope":
            # Past this, transformers switches the frequencies of every request in the batch.
            return int((config | rope)["original_max_position_embeddings"])
        return int(self.config.max_position_embeddings)

    @cached_property
    def folder(self) -> Path:
        """Where the files are. A hub model's weights arrive there with the first `load`."""
        with self._reading("config"):
            return Path(cached_file(self.name, "config.json")).parent

    @cached_property
    def revision(self) -> str:
        """A hub model's commit; for a folder, a digest of its files' names, sizes and times."""
        if not Path(self.name).is_dir():
            return self.folder.name
        files = {path.name: path.stat() for path in self.folder.iterdir() if path.is_file()}
        return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in files.items()})

    @property
    def sources(self) -> tuple[str, ...]:
        """The revisions of every checkpoint that `load` reads."""
        return (self.revision,)

    @cached_property
    def tokenizer_fingerprint(self) -> str:
        return digest(self.tokenizer.get_vocab())

    @cached_property
    def tokenizer(self) -> Any:
        with self._reading("tokenizer"):
            tokenizer: Any = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
                raise FileNotFoundError("tokenizer.json is missing")
        return tokenizer

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The tokens at which transformers' `generate` stops, else the tokenizer's."""
        eos: Any = self.config.eos_token_id
        with suppress(OSError):  # generation_config.json is optional
            eos = GenerationConfig.from_pretrained(self.name).eos_token_id
        if eos is None:
            eos = self.tokenizer.eos_token_id
        ids = eos if isinstance(eos, list) else [eos]
        return frozenset(i for i in ids if i is not None and i < self.config.vocab_size)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        """The values of `generation_config.json`, under the names of `SamplingParams`."""
        saved = {}
        with suppress(OSError):  # the file is optional
            saved = GenerationConfig.from_pretrained(self.name).to_diff_dict()
        names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
        return {name: saved[name] for name in names if saved.get(name) is not None}

    def require_whole(self, user: str, remedy: str) -> None:
        """For a `user` that cannot attach a helper to the target."""
        if self.kind != "model" or self.feature_size:
            raise SetupError(f"{user} takes no early exit and no EAGLE-3 head; {remedy}.")

    def check_tokenizer(self, target: "Checkpoint") -> None:
        """Every id that both tokenizers define must mean the same token."""
        ours, theirs = ({i: t for t, i in c.tokenizer.get_vocab().items()} for c in (self, target))
        for index in sorted(ours.keys() & theirs.keys()):
            if ours[index] != theirs[index]:
                raise SetupError(
                    f"{self} has a different tokenizer: id {index} is {ours[index]!r}, but "
                    f"{theirs[index]!r} for the target; use a {self.role} of the target's family."
                )

    def load(self, dtype: str) -> Any:
        """The model on the CPU, its weights still mapped from the file where possible."""
        with self._reading("weights"):
            model, report = AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=dtype if dtype == "auto" else getattr(torch, dtype),
                output_loading_info=True,
                trust_remote_code=False,
            )
        if missing := report["missing_keys"]:  # transformers would fill them with random numbers
            raise SetupError(f"{self} lacks the weight {min(missing)}; use a complete checkpoint.")
        return model.eval().requires_grad_(False)
