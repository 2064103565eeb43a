import json
from unittest.mock import Mock

import pytest

from sv_backend import SamplingParams, SVError
from sv_backend.bench import remote
from sv_backend.bench.interleave import interleave, run_alone
from sv_backend.bench.run import Job
from tests.cli.test_commands import run
from tests.serving.triton.harness import flags


def test_bench_times_a_running_server(server):
    options = flags(server=server.grpc, arms="target,server,server:1", concurrency=2, rate=100)
    options += flags(requests=3, repeats=2, max_tokens=10, temperature=1)
    rows = json.loads(run("bench", *options, "--json"))["results"]
    assert [row["arm"] for row in rows] == ["target", "server", "server:1"] * 2
    assert all(row["tokens"] == 60 and row["same_output"] == 6 for row in rows)
    assert rows[0]["drafted"] == 0 and rows[0]["first_token_seconds"]["p50"] > 0


def test_a_server_arm_gives_the_targets_tokens_from_an_empty_cache(server, plain, monkeypatch):
    monkeypatch.setattr(remote, "tensors", sent := Mock(wraps=remote.tensors))
    prompt, params = "a long prefix " * 8, SamplingParams(max_tokens=9, seed=3, top_k=20)
    arm = remote.ServerArm(server.grpc, "sv")
    for _ in range(2):
        outputs = run_alone(arm, Job([prompt], [params], 1)).outputs
        assert outputs == [plain.generate(prompt, params)[0].token_ids]
    assert len({call.args[0]["cache_salt"] for call in sent.call_args_list}) == 2
    with pytest.raises(SVError, match="max_model_len"):
        run_alone(arm, Job([prompt * 9], [params], 1))


@pytest.mark.parametrize(("concurrency", "slices"), [(1, 3), (3, 1)])
def test_server_arms_alternate_whenever_no_request_is_in_flight(server, concurrency, slices):
    job = Job(["a", "b", "c"], [SamplingParams(max_tokens=4, seed=1)] * 3, concurrency)
    arms = {cap: remote.ServerArm(server.grpc, "sv", cap) for cap in (0, 2)}
    plain, drafting = interleave(arms, job, slice_seconds=1e-9).values()
    assert plain.slices == drafting.slices == slices and plain.outputs == drafting.outputs
