"""Arms that run in this process, each on its own engine over the same loaded models."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial

from sv_backend.bench.arms import ArmSpec
from sv_backend.bench.meters import WatchedPolicy, WatchedRuntime
from sv_backend.bench.rivals import Oracle, SmartSpec, Staged, Svip
from sv_backend.bench.run import Arm, Load, Progress, Run, Traffic
from sv_backend.config import Settings
from sv_backend.errors import RequestError
from sv_backend.policies.base import Policy, PolicyContext
from sv_backend.policies.cost.curves import PassTimer
from sv_backend.prompt_files.reading import Entry, as_messages, as_text
from sv_backend.request import Request, SamplingParams
from sv_backend.runtimes.base import SHORT_PASS
from sv_backend.serving.dispatcher import Dispatcher
from sv_backend.serving.inputs.processor import InputProcessor, Prompt
from sv_backend.startup.assembly import POLICIES, Overrides, assemble
from sv_backend.startup.loading import Loaded

_RIVALS: dict[str, Callable[..., Policy]] = {"svip": Svip, "smartspec": SmartSpec, "staged": Staged}


def as_prompts(entries: Sequence[Entry], loaded: Loaded, chat: bool = True) -> list[Prompt]:
    """Token ids, through the chat template if there is one. A bad prompt fails before any run."""
    processor, chat = InputProcessor(loaded), chat and bool(loaded.tokenizer.chat_template)
    prompts: list[Prompt] = []
    for entry in entries:
        try:
            prompt = processor.render_chat(as_messages(entry)) if chat else as_text(entry)
            prompts.append(processor.make_request(prompt, SamplingParams()).prompt)
        except RequestError as error:
            raise RequestError(f"Prompt {as_text(entry)[:40]!r}: {error}") from None
    return prompts


def warm_up(loaded: Loaded) -> None:
    """A runtime may record each short pass once. That must not fall to whichever arm runs first."""
    for runtime in loaded.runtimes.values():
        probe = PassTimer(runtime, 1, SHORT_PASS)
        for tokens in [*range(1, probe.max_tokens + 1)] * 2:
            probe.launch(tokens)
    gc.collect()


def named_arm(spec: ArmSpec, loaded: Loaded) -> Arm:
    if spec.kind == "oracle":
        return _oracle_arm(spec.settings, loaded)
    if rival := _RIVALS.get(spec.kind):
        return policy_arm(spec.settings, loaded, lambda context: rival(context, *spec.options))
    return policy_arm(spec.settings, loaded)


def _oracle_arm(settings: Settings, loaded: Loaded) -> Arm:
    """The target first writes the same outputs alone, untimed. Each request needs its own seed."""
    answers: dict[int, list[int]] = {}
    rehearse = policy_arm(settings.replace(policy="target"), loaded)
    timed = policy_arm(settings, loaded, partial(Oracle, answers=answers))

    def arm(
        prompts: list[Prompt], params: list[SamplingParams], load: Load, progress: Progress
    ) -> Run:
        outputs = rehearse(prompts, params, len(prompts), lambda _: None).outputs
        answers.clear()
        answers.update(zip((each.seed or 0 for each in params), outputs, strict=True))
        return timed(prompts, params, load, progress)

    return arm


def policy_arm(
    settings: Settings, loaded: Loaded, policy: Callable[[PolicyContext], Policy] | None = None
) -> Arm:
    """`policy` takes the place of the one that the settings name."""
    return _EngineArm(settings, loaded, policy)


class _EngineArm:
    def __init__(
        self, settings: Settings, loaded: Loaded, policy: Callable[[PolicyContext], Policy] | None
    ) -> None:
        def watched(context: PolicyContext) -> Policy:
            make = policy or POLICIES[settings.policy if context.drafter else "target"]
            self._policy = WatchedPolicy(make(context))
            return self._policy

        self._engine = engine = assemble(settings, loaded, Overrides(policy=watched))
        self._dispatcher = Dispatcher(engine, loaded.tokenizer.backend_tokenizer)
        self._processor = InputProcessor(loaded, settings.draft_length)
        self._runtimes = [WatchedRuntime(model.runtime) for model in engine.runners.values()]
        for model, runtime in zip(engine.runners.values(), self._runtimes, strict=True):
            model.runtime = runtime

    def __call__(
        self, prompts: list[Prompt], params: list[SamplingParams], load: Load, progress: Progress
    ) -> Run:
        engine, requests = self._engine, list(map(self._processor.make_request, prompts, params))
        engine.scheduler.pool.evict(range(engine.scheduler.pool.count))  # an empty prefix cache
        before = {role: model.stopwatch.seconds for role, model in engine.runners.items()}
        engine.counters.verify_lengths.clear()

        run = self._drive(requests, Traffic(len(requests), load, progress))
        for role, model in engine.runners.items():
            run.model_seconds[role] = model.stopwatch.seconds - before[role]
        run.verify_lengths = engine.counters.verify_lengths.copy()
        run.prefill_seconds = sum(runtime.take_seconds() for runtime in self._runtimes)
        run.predictions, run.agreements = self._policy.take()
        return run

    def _drive(self, requests: list[Request], traffic: Traffic) -> Run:
        """Text decoding is timed too."""
        counters, run = self._engine.counters, traffic.run
        while traffic.unfinished:
            for index in traffic.due():
                self._dispatcher.add(requests[index], traffic.receive, index)
            if not self._engine.busy:
                time.sleep(traffic.wait() or 0)
                continue
            read, tokens, began = counters.prefill_tokens, run.tokens, time.perf_counter()
            updates = self._dispatcher.step()
            seconds, tokens = time.perf_counter() - began, run.tokens - tokens
            run.busy_seconds += seconds
            run.prompt_tokens += counters.prefill_tokens - read
            if counters.prefill_tokens == read:
                run.decode_seconds += seconds
                run.decode_tokens += tokens
                run.decode_steps.append((len(updates), tokens, seconds))
        return run
