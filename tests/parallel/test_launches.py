"""Four ranks, torchrun and Triton, and the ways in which ranks are lost."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.error import URLError
from urllib.request import urlopen

import psutil
import pytest

from sv_backend import LLM, SamplingParams
from sv_backend.config import Settings
from sv_backend.errors import EngineStoppedError, SetupError
from sv_backend.startup.loading import load_models
from tests.parallel.checks import CRAMPED, VARIANTS, alive, check_same_as_one_process, listening
from tests.serving.triton.harness import ask, eventually, flags, free_ports, serving, text
from tests.toys import save_triple

pytestmark = pytest.mark.slow

PROMPTS = ["Once upon a time", "Hello", "1, 2, 3,", "def main():", "Why?"]
SAMPLING = [{"temperature": 0, "max_tokens": 16}, {"temperature": 1, "seed": 7, "max_tokens": 16}]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return save_triple(folder, "qwen2", num_key_value_heads=4, max_position_embeddings=20_000)


@pytest.fixture(scope="module")
def wanted(wide):
    with LLM(wide["target"], dtype="float32") as llm:
        return [[o.text for o in llm.generate(PROMPTS, SamplingParams(**s))] for s in SAMPLING]


def ranks_under(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return [
        child for child in children if alive(child) and "sv_backend.parallel" in child.cmdline()
    ]


def ready(address):
    with suppress(URLError, OSError):
        return urlopen(f"http://{address}/v2/health/ready", timeout=5).status == 200
    return False


@contextmanager
def running(*commands):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, *command], **pipes) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()
            process.wait(60)


def two_hosts(*arguments):
    port = str(free_ports()["http_port"])
    launch = "-m", "tests.parallel.torchrun"
    return running(*([*launch, node, port, *arguments] for node in "01"))


def test_four_ranks_match_one_process_until_one_freezes(wide, request):
    settings = Settings(**wide, **CRAMPED)
    alone, sharded = (load_models(settings.replace(tensor_parallel=n)) for n in (1, 4))
    request.addfinalizer(sharded.executor.close)
    for changes in VARIANTS:
        check_same_as_one_process(settings.replace(**changes), alone, sharded)

    others = [psutil.Process(process.pid) for process in sharded.executor.processes]
    others[1].suspend()  # like a host that has lost power, it closes no socket
    with pytest.raises(EngineStoppedError, match="silent for 20 s"):
        check_same_as_one_process(settings, alone, sharded)
    assert not any(other.is_running() for other in others)


def test_closing_ends_the_ranks(wide, wanted):
    with LLM(**wide, dtype="float32", tensor_parallel=2) as llm:
        (rank,) = ranks_under(psutil.Process())
        assert [o.text for o in llm.generate(PROMPTS, SamplingParams(**SAMPLING[1]))] == wanted[1]
    assert not rank.is_running()


def test_a_failed_start_leaves_no_rank(wide):
    with pytest.raises(SetupError, match="KV cache holds"):
        LLM(**wide, tensor_parallel=2, max_model_len=1000, kv_cache_tokens=64)
    assert not ranks_under(psutil.Process())


def test_ranks_end_with_a_killed_parent(wide):
    script = (
        "import sys, sv_backend; m = sv_backend.LLM(sys.argv[1], tensor_parallel=2); input('\\n')"
    )
    with running(["-uc", script, wide["target"]]) as (parent,):
        parent.stdout.readline()
        (rank,) = ranks_under(parent)
        parent.kill()
        eventually(lambda: not alive(rank), 30)


@pytest.mark.parametrize("size", [2, 4])
def test_triton_matches_one_process_and_reports_a_dead_rank(wide, wanted, size):
    with serving(**wide, dtype="float32", max_batch_size=8, tensor_parallel=size) as server:
        for sampling, texts in zip(SAMPLING, wanted, strict=True):
            answers = ask(server, *({"text_input": prompt, **sampling} for prompt in PROMPTS))
            assert list(map(text, answers)) == texts
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert listening(family) == {"127.0.0.1"}

        ranks_under(server.process)[-1].kill()  # while idle
        eventually(lambda: not ready(server.http) and not any(map(alive, family)), 30)
        assert f"[engine_stopped] Rank {size - 1} died" in server.log()


def test_torchrun_spans_hosts(wide, wanted):
    options = flags(**wide, **SAMPLING[1], dtype="float32", max_batch_size=8, tensor_parallel=2)
    with two_hosts("-m", "sv_backend", "generate", "--json", *options, *PROMPTS) as hosts:
        first, second = (host.communicate(timeout=300)[0] for host in hosts)
        assert [host.returncode for host in hosts] == [0, 0]
    assert [output["text"] for output in json.loads(first)] == wanted[1] and not second


def test_triton_under_torchrun_exits_when_a_host_is_lost(wide, wanted):
    ports = free_ports()
    options = flags(**wide, **ports, dtype="float32", max_batch_size=8, tensor_parallel=2)
    address = f"127.0.0.1:{ports['http_port']}"
    with two_hosts("-m", "sv_backend", "serve", *options) as hosts:
        eventually(lambda: ready(address) or hosts[0].poll() is not None, 300)
        body = json.dumps({"text_input": PROMPTS[0], **SAMPLING[0]}).encode()
        reply = urlopen(f"http://{address}/v2/models/sv/generate", body, timeout=60)
        assert json.load(reply)["text_output"] == wanted[0][0]
        first, second = (psutil.Process(host.pid).children(recursive=True) for host in hosts)
        assert listening([psutil.Process(hosts[0].pid), *first, *second]) == {"127.0.0.1"}

        second[0].kill()
        assert all(host.wait(30) for host in hosts)
        assert not any(map(alive, first))
