"""The share of a step that onnxruntime engines spend outside their graphs.

python -m benchmarks.engine_overhead ENGINES
"""

import argparse
import time

from sv_backend.config import Settings
from sv_backend.request import Request, SamplingParams
from sv_backend.runtimes.compiled.ort_session import OrtSession
from sv_backend.startup.assembly import assemble
from sv_backend.startup.loading import load_models

TOPICS = "tides", "bread", "chess", "bees", "glass", "maps", "sleep", "trains"
TOKENS = 24


class GraphTimer:
    """Adds up the time inside onnxruntime's run call, and nothing else."""

    def __init__(self) -> None:
        self.seconds = 0.0
        launch = OrtSession._launch

        def timed(session: OrtSession, profile: int) -> None:
            began = time.perf_counter()
            launch(session, profile)
            self.seconds += time.perf_counter() - began

        OrtSession._launch = timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", help="a folder from `sv build`, with all three models")
    folder = parser.parse_args().engines
    timer, settings = GraphTimer(), Settings(engines=folder, max_batch_size=len(TOPICS))
    loaded = load_models(settings)
    prompts = [loaded.tokenizer.encode(f"Here is what I know about {topic}.") for topic in TOPICS]
    print("policy  temperature  requests  ms per step  outside the graphs")
    for policy in ("target", "sv"):
        engine = assemble(settings.replace(policy=policy), loaded)
        for temperature, requests in ((0, 1), (0, 8), (0.8, 1), (0.8, 8)):
            params = SamplingParams(max_tokens=TOKENS, temperature=temperature)
            for seed, prompt in enumerate(prompts[:requests]):
                engine.add(Request(prompt, params, seed, frozenset()))
            engine.step()  # the prefill, whose long pass would lower the share
            steps, timer.seconds, began = 0, 0.0, time.perf_counter()
            while engine.busy:
                engine.step()
                steps += 1
            seconds = time.perf_counter() - began
            print(
                f"{policy:6}  {temperature:11}  {requests:8}  {1000 * seconds / steps:11.0f}  "
                f"{1 - timer.seconds / seconds:18.1%}"
            )


if __name__ == "__main__":
    main()
