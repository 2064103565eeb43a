"""What every runtime must do. A runtime's tests subclass `Contract` and give two fixtures:
`runtime`, with at least `BLOCKS` blocks allocated, and `reference`, the stock float32 model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sv_backend.batch import Batch

BLOCKS, REQUESTS, LENGTH = 12, 3, 96


def make_batch(runtime, sequences, starts, blocks, rows=None):
    tokens = [token for s, start in zip(sequences, starts, strict=True) for token in s[start:]]
    counts = np.array([len(s) for s in sequences]) - starts
    rows = np.arange(len(tokens)) if rows is None else np.array(rows, np.int64)
    ids = torch.tensor(tokens, device=runtime.device)
    return Batch(ids, np.array(starts), counts, np.asarray(blocks, np.int32), rows)


def expected(reference, sequences, starts):
    pairs = zip(sequences, starts, strict=True)
    return torch.cat([reference(torch.tensor([s])).logits[0, start:] for s, start in pairs])


class Contract:
    tolerance = 2e-4

    @pytest.fixture
    def blocks(self, runtime):
        each = -(-LENGTH // runtime.info.block_size)
        return np.random.default_rng(0).permutation(REQUESTS * each).reshape(REQUESTS, each)

    def check(self, actual, wanted):
        assert actual.dtype == torch.float32
        torch.testing.assert_close(actual.cpu(), wanted, atol=self.tolerance, rtol=0)

    def test_ragged_appends_with_rollback_and_idle_requests(self, runtime, reference, blocks):
        rng = np.random.default_rng(1)
        sequences = [[] for _ in range(REQUESTS)]
        for step in range(12):
            chosen = rng.permutation(REQUESTS)[: rng.integers(1, REQUESTS + 1)]
            starts = [max(len(sequences[i]) - rng.integers(4), 0) for i in chosen]
            for i, start in zip(chosen, starts, strict=True):
                count = min(rng.integers(1, 40 if step % 3 == 0 else 7), LENGTH - start)
                sequences[i][start:] = rng.integers(runtime.info.vocab_size, size=count).tolist()
            active = [sequences[i] for i in chosen]
            logits = runtime.forward(make_batch(runtime, active, starts, blocks[chosen]))
            self.check(logits, expected(reference, active, starts))
        assert max(map(len, sequences)) > 64

    def test_only_the_rows_asked_for_come_back(self, runtime, reference, blocks):
        sequences, starts = [[5, 6, 7, 8], [9], [10, 11, 12]], [0, 0, 0]
        logits = runtime.forward(make_batch(runtime, sequences, starts, blocks, [1, 3, 7]))
        self.check(logits, expected(reference, sequences, starts)[[1, 3, 7]])

    def test_a_call_with_no_logit_rows_still_fills_the_cache(self, runtime, reference, blocks):
        sequence = list(range(20, 60))
        nothing = runtime.forward(make_batch(runtime, [sequence[:-1]], [0], blocks[:1], []))
        assert nothing.shape == (0, runtime.info.vocab_size)
        logits = runtime.forward(make_batch(runtime, [sequence], [39], blocks[:1]))
        self.check(logits, expected(reference, [sequence], [39]))

    def test_a_split_batch_gives_the_same_logits(self, runtime, reference, blocks):
        sequences, starts = [list(range(30, 41)), [3], list(range(50, 57))], [0, 0, 0]
        parts = make_batch(runtime, sequences, starts, blocks).split(4)
        logits = torch.cat([runtime.forward(part) for part in parts])
        self.check(logits, expected(reference, sequences, starts))

    def test_logits_survive_the_next_call(self, runtime, reference, blocks):
        first = runtime.forward(make_batch(runtime, [[1, 2, 3]], [0], blocks[:1]))
        runtime.forward(make_batch(runtime, [[7, 8, 9]], [0], blocks[1:2]))
        self.check(first, expected(reference, [[1, 2, 3]], [0]))


class ForkingContract(Contract):
    def test_siblings_see_only_what_is_before_them_and_can_be_kept(
        self, runtime, reference, blocks
    ):
        stem, other = list(range(10, 39)), [7, 8, 9]
        paths = [[50], [50, 51], [50, 51, 52], [60], [50, 61], [50, 51, 52, 62]]
        sequences = [other, *(stem + path for path in paths)]
        wanted = expected(reference, sequences, [0, *(len(s) - 1 for s in sequences[1:])])
        runtime.forward(make_batch(runtime, [stem], [0], blocks[1:2]))
        batch = make_batch(runtime, [other, stem + [p[-1] for p in paths]], [0, 29], blocks[:2])
        batch = replace(batch, stands=np.array([0, 1, 2, *(28 + len(path) for path in paths)]))
        self.check(runtime.forward(batch), wanted)
        self.check(torch.cat([runtime.forward(part) for part in batch.split(7)]), wanted)

        cells = batch.kv_indices(runtime.info.block_size)
        runtime.copy_kv(cells[7:8], cells[4:5])  # from one block to another
        kept = [*stem, 50, 61, 70]
        logits = runtime.forward(make_batch(runtime, [kept], [31], blocks[1:2]))
        self.check(logits, expected(reference, [kept], [31]))
