import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sv_backend.runner.spec_batch import SpecBatch
from sv_backend.sampling.processing import process
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.scheduler import Plan
from sv_backend.scheduling.slots import SlotTable
from tests.sampling.reference import distribution
from tests.toys import request

PARAMS = st.fixed_dictionaries(
    {"max_tokens": st.just(20)},
    optional={
        "temperature": st.sampled_from([0, 0.3, 1, 2.5]),
        "top_k": st.sampled_from([-1, 1, 3, 200, 10**6]),
        "top_p": st.sampled_from([0.01, 0.5, 0.93]),
        "min_p": st.sampled_from([0.02, 0.5, 1]),
        "repetition_penalty": st.sampled_from([0.5, 1.7]),
        "presence_penalty": st.sampled_from([-1, 2]),
        "frequency_penalty": st.sampled_from([-0.5, 1]),
        "min_tokens": st.integers(0, 6),
        "stop_token_ids": st.lists(st.integers(0, 5), max_size=3),
    },
)


def drafted_rows(mixes, rng, device):
    """Requests with three draft tokens each, and the four rows that the target gives for each."""
    count = len(mixes)
    table = SlotTable(BlockPool(1, 32), count, 32)
    requests = [request(rng.integers(6, size=3 + i).tolist(), **mix) for i, mix in enumerate(mixes)]
    for slot, one in enumerate(requests):
        one.output = rng.integers(6, size=slot).tolist()
        table.fill(slot, one)
    plan = Plan(np.arange(count), table.lengths, table.lengths, np.full(count, 3), 0)
    batch = SpecBatch(table, plan, device)
    batch.drafts[:] = torch.from_numpy(rng.integers(6, size=(count, 3)))
    return requests, batch.rows(plan.depths + 1)


@given(st.lists(PARAMS, min_size=1, max_size=4), st.sampled_from([9, 700]), st.integers(0, 99))
def test_each_drafted_position_is_processed_as_in_plain_decoding(mixes, width, seed):
    rng, count = np.random.default_rng(seed), len(mixes)
    requests, rows = drafted_rows(mixes, rng, torch.device("cpu"))
    logits = rng.standard_normal((4 * count, width)).astype(np.float32)

    scores, broken = process(torch.tensor(logits), rows)

    assert not broken.any()
    for row, (owner, offset) in enumerate(zip(rows.req_indices, rows.offsets, strict=True)):
        one = requests[owner]
        output = one.output + rows.batch.drafts[owner, :offset].tolist()
        wanted = distribution(logits[row], one.prompt, output, one.params)
        np.testing.assert_allclose(scores[row].softmax(0), wanted, atol=1e-5)


def test_penalties_keep_counts_and_do_not_reread_the_context(monkeypatch):
    """Once its tokens are counted, the context can be overwritten, and no array is as long."""
    table, context = SlotTable(BlockPool(1, 32), 1, 20_000), [1, 2, 3] * 5000
    one = request(context, repetition_penalty=2, frequency_penalty=1, max_tokens=None)
    table.fill(0, one)
    sizes, upload, slots = [], SpecBatch.upload, np.arange(1)
    monkeypatch.setattr(
        SpecBatch, "upload", lambda self, a: sizes.append(a.size) or upload(self, a)
    )
    for token in (4, 4, 2):
        table.tokens[:] = 7
        table.append(slots, np.array([[token]]), np.ones(1, int))
        plan = Plan(slots, table.lengths, table.lengths, np.zeros(1, int), 0)
        scores, _ = process(
            torch.ones(1, 8), SpecBatch(table, plan, torch.device("cpu")).rows(slots + 1)
        )
    assert scores[0].tolist() == [0, -0.5, -1.5, -0.5, -2.5, 0, 0, 0]
    assert max(sizes) == 4
