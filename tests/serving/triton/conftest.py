import json
import re
import shutil
from pathlib import Path

import pytest

from sv_backend.config import Settings
from sv_backend.serving.triton.repository import quote, write_repository
from tests.serving.triton.harness import serving
from tests.toys import byte_tokenizer, save_model

TEMPLATE = (
    "{% if tools %}{{ tools[0].function.name }} {{ mood }} {% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}."
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# A prompt that names a file blocks until that file exists; "FILE.log" gets a byte at each start.
GATE = """
import os, time
from sv_backend.serving.inputs.processor import InputProcessor

request = InputProcessor.make_request

def gated(self, prompt, *arguments, **options):
    if isinstance(prompt, str) and prompt.startswith("/"):
        with open(prompt + ".log", "a") as log:
            log.write(".")
        while not os.path.exists(prompt):
            time.sleep(0.01)
    return request(self, prompt, *arguments, **options)

InputProcessor.make_request = gated
"""


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """Its requests can last minutes, and its `generation_config.json` makes them greedy."""
    folder = tmp_path_factory.mktemp("long")
    save_model(folder, max_position_embeddings=100_000)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    return str(folder)


def write_first_format(repository, name, **settings):
    """The two `config.pbtxt` as the first release wrote them."""
    write_repository(repository, Settings(**settings), name)
    for suffix in ("", "_unary"):
        saved = Path(__file__).with_name(f"config-1{suffix.replace('_', '-')}.pbtxt").read_text()
        lines = [re.sub("parameters .*\n", "", saved)]
        for key, value in settings.items() if not suffix else ():
            lines.append(f'parameters {{ key: "{key}" value {{ string_value: {quote(value)} }} }}')
        (repository / (name + suffix) / "config.pbtxt").write_text("\n".join(lines))


@pytest.fixture(scope="session")
def server(triple, long_model, tmp_path_factory):
    """Three models: `sv`, with the gate; `tensorrt_llm_bls`, with a shared prefix cache and a
    template for tools; and `slow`, the long model with room for three, in an old configuration."""
    repository = tmp_path_factory.mktemp("a repository")
    settings = Settings(**triple, dtype="float32", max_batch_size=8)
    write_repository(repository, settings.replace(policy="sv"))  # whatever the timings, it drafts
    with (repository / "sv" / "1" / "model.py").open("a") as file:
        file.write(GATE)
    target = shutil.copytree(triple["target"], tmp_path_factory.mktemp("tools") / "target")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(target)
    settings = settings.replace(target=target, shared_prefix_cache=True)
    write_repository(repository, settings, "tensorrt_llm_bls")
    write_first_format(repository, "slow", target=long_model, max_batch_size=2, max_queue_size=1)
    with serving(model_repository=repository) as running:
        yield running
        assert "Restarting" not in running.log()
