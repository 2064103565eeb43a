"""The user's prompts as requests, run to their end."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass

from tqdm import tqdm

from sv_backend.bench.local import as_prompts
from sv_backend.engine.core import Engine
from sv_backend.prompt_files.reading import Entry
from sv_backend.request import Request, SamplingParams, Update
from sv_backend.serving.inputs.processor import InputProcessor
from sv_backend.startup.loading import Loaded

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    entries: list[Entry]
    params: SamplingParams
    count: int  # at most this many of the entries are used
    chat: bool

    def requests(self, loaded: Loaded) -> list[Request]:
        """The same choice of prompts and seeds every time."""
        entries = random.Random(0).sample(self.entries, min(self.count, len(self.entries)))
        processor, prompts = InputProcessor(loaded), as_prompts(entries, loaded, self.chat)
        return [
            processor.make_request(prompt, self.params.model_copy(update={"seed": seed}))
            for seed, prompt in enumerate(prompts, self.params.seed or 0)
        ]


def run_to_completion(engine: Engine, requests: list[Request]) -> Iterator[Update]:
    log.info("The target is answering %d prompts", len(requests))
    for request in requests:
        engine.add(request)
    most = sum(request.params.max_tokens or 0 for request in requests)
    with tqdm(total=most, unit="token", disable=None) as bar:
        while engine.busy:
            for update in engine.step():
                if update.error:
                    raise update.error
                bar.update(len(update.tokens))
                yield update
