"""What one caller can do to another, or learn of them, on the real server."""

import pytest

from tests.serving.triton.harness import ask, eventually, metrics, stream, tensors, text

SHORT = {"text_input": "a", "max_tokens": 8, "temperature": 0}
GUIDED = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "a+"}


def test_requests_being_preprocessed_block_nobody_and_can_time_out_or_be_cancelled(
    server, tmp_path
):
    gate, rows_begun = tmp_path / "gate", tmp_path / "gate.log"
    heavy = {**SHORT, **GUIDED, "text_input": str(gate)}
    cancelled = metrics(server)["sv_requests_total:cancelled"]
    try:
        with stream(server) as (client, replies):
            for _ in range(8):
                client.async_stream_infer("sv", tensors(*[heavy] * 16))
            eventually(rows_begun.exists)
            late, light = ask(server, {**heavy, "timeout_seconds": 0.05}, SHORT)
            assert late[0]["error"].startswith("[deadline_exceeded]") and text(light)

            for _ in range(4):  # with the 128 above, the last passes the 1,032 sequences allowed
                client.async_stream_infer("sv", tensors({**heavy, "num_return_sequences": 256}))
            assert replies.get(timeout=60).message().startswith("[unavailable]")
            client.stop_stream(cancel_requests=True)
        eventually(lambda: metrics(server)["sv_requests_total:cancelled"] >= cancelled + 11)
    finally:
        gate.touch()
    assert text(ask(server, {**SHORT, **GUIDED})[0]).startswith("a")
    assert len(rows_begun.read_text()) <= 6  # of 133 rows, one for each of the queue's threads


@pytest.mark.parametrize(
    ("model", "salts", "shared"),
    [
        ("sv", (None, None), False),
        ("sv", ("", ""), False),
        ("sv", ("a", None), False),
        ("sv", ("a", "a"), True),
        ("slow", (None, None), False),
        ("tensorrt_llm_bls", (None, None), True),
        ("tensorrt_llm_bls", ("a", None), False),
    ],
)
def test_prefixes_are_shared_under_one_salt_or_if_the_operator_says_so(
    server, model, salts, shared
):
    call = {"text_input": f"{salts}: my PIN is 1234. " * 4, "return_perf_metrics": True}
    for salt in salts:
        [[response]] = ask(
            server, call | ({} if salt is None else {"cache_salt": salt}), model=model
        )
    assert (response["kv_cache_reused_blocks"].item() > 0) == shared


def test_the_sequences_of_one_request_share_their_prefix(server):
    row = {"text_input": "q" * 70, "num_return_sequences": 2, "return_perf_metrics": True}
    [responses] = ask(server, [row, row])
    assert sorted(r["kv_cache_reused_blocks"].item() for r in responses) == [0, 2, 2, 2]


def test_each_model_says_once_how_it_shares(server):
    for words in (
        "sv shares cached prefixes only",
        "tensorrt_llm_bls shares cached prefixes among",
    ):
        assert server.log().count(f"Model {words}") == 1
