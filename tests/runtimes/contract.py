"""What every runtime must do. A runtime's tests subclass `Contract` and give two fixtures:
`runtime`, with at least `BLOCKS` blocks allocated, and `reference`, the stock float32 model."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from sv_backend.batch import Batch, TreeMask
from sv_backend.runtimes.base import forward_in_parts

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


@dataclass
class Tree:
    """A request's text, whose last token is the root, and the nodes that are stored after it."""

    stem: list[int]
    tokens: list[int]
    paths: list[list[int]]  # each node's ancestors and itself, as indices of nodes

    @classmethod
    def random(cls, rng, stem_length, widths, vocab_size=257):
        """`widths` holds the nodes of each level."""
        paths, level = [], [[]]
        for width in widths:
            level = [[*level[rng.integers(len(level))], len(paths) + i] for i in range(width)]
            paths += level
        stem, tokens = (
            rng.integers(vocab_size, size=n).tolist() for n in (stem_length, len(paths))
        )
        return cls(stem, tokens, paths)

    def text(self, cache_position):
        """All that the token there attends to."""
        if (node := cache_position - len(self.stem)) < 0:
            return self.stem[: cache_position + 1]
        return self.stem + [self.tokens[i] for i in self.paths[node]]

    def mask(self, cache_position):
        if (node := cache_position - len(self.stem)) < 0:
            return cache_position, cache_position + 1, 0
        path = self.paths[node]
        return len(self.stem) - 1 + len(path), len(self.stem), sum(1 << i for i in path)

    def __len__(self):
        return len(self.stem) + len(self.tokens)


def tree_batch(runtime, trees, starts, ends, blocks):
    """Each tree's cache positions from its start up to its end."""
    spans = list(zip(trees, starts, ends, strict=True))
    batch = make_batch(runtime, [(t.stem + t.tokens)[:end] for t, _, end in spans], starts, blocks)
    masks = [tree.mask(at) for tree, start, end in spans for at in range(start, end)]
    *on_host, ancestors = np.array(masks, np.uint64).view(np.int64).T.copy()
    return replace(batch, tree=TreeMask(*on_host, torch.tensor(ancestors, device=runtime.device)))


def expected_on_paths(reference, tree):
    """[len(tree), V] from plain causal passes, one along the path to each leaf."""
    inner = {node for path in tree.paths for node in path[:-1]}
    leaves, stem = [path for path in tree.paths if path[-1] not in inner] or [[]], len(tree.stem)
    depth = max(map(len, leaves))
    texts = [
        tree.stem + [tree.tokens[i] for i in path] + [0] * (depth - len(path)) for path in leaves
    ]
    logits = reference(torch.tensor(texts)).logits
    wanted = logits.new_empty(len(tree), logits.shape[2])
    for path, rows in zip(leaves, logits, strict=True):
        wanted[[*range(stem), *(stem + node for node in path)]] = rows[: stem + len(path)]
    return wanted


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


class TreeContract(Contract):
    """For a runtime that takes tree masks."""

    @pytest.fixture(scope="class")
    @staticmethod
    def forest(reference):
        """Trees and their logits. The first has 64 nodes on 16 levels, in three blocks of 32.
        The second is a chain, and the third has only a root before it."""
        rng = np.random.default_rng(2)
        trees = [
            Tree.random(rng, *shape) for shape in [(27, [4] * 16), (30, [1] * 7), (1, [3, 5, 2])]
        ]
        return trees, [expected_on_paths(reference, tree) for tree in trees]

    def feed(self, runtime, forest, starts, ends, blocks, limit=None):
        """Requests with nothing to feed are left out."""
        fed = [i for i in range(len(starts)) if starts[i] < ends[i]]
        trees, wanted, starts, ends = ([each[i] for i in fed] for each in (*forest, starts, ends))
        batch = tree_batch(runtime, trees, starts, ends, blocks[fed])
        parts = batch.split(limit) if limit else [batch]
        logits = torch.cat([forward_in_parts(runtime, part) for part in parts])
        self.check(
            logits, torch.cat([w[s:e] for w, s, e in zip(wanted, starts, ends, strict=True)])
        )

    @pytest.mark.parametrize("limit", [None, 23], ids=["whole", "split"])
    def test_prompts_and_their_trees_at_once(self, runtime, forest, blocks, limit):
        assert runtime.info.max_tree_nodes == 64
        self.feed(runtime, forest, [0, 0, 0], [len(tree) for tree in forest[0]], blocks, limit)

    def test_trees_level_by_level(self, runtime, forest, blocks):
        starts = [0, 0, 0]
        for depth in range(17):
            ends = [len(t.stem) + sum(len(path) <= depth for path in t.paths) for t in forest[0]]
            self.feed(runtime, forest, starts, ends, blocks)
            starts = ends

    def test_decoding_goes_on_after_an_accepted_path(self, runtime, reference, forest, blocks):
        trees, size = forest[0], runtime.info.block_size
        self.feed(runtime, forest, [0, 0, 0], [len(tree) for tree in trees], blocks)
        sources, targets = [], []
        for tree, table in zip(trees, blocks, strict=True):
            kv_indices = (table[:, None] * size + np.arange(size)).ravel()[len(tree.stem) :]
            sources += kv_indices[tree.paths[-1]].tolist()
            targets += kv_indices[: len(tree.paths[-1])].tolist()
        # Backwards, a copy that went token by token would overwrite sources before reading them.
        runtime.copy_kv(np.array(sources[::-1]), np.array(targets[::-1]))
        sequences = [[*tree.text(len(tree) - 1), 70, 71] for tree in trees]
        starts = [len(sequence) - 2 for sequence in sequences]
        logits = runtime.forward(make_batch(runtime, sequences, starts, blocks))
        self.check(logits, expected(reference, sequences, starts))

    def test_a_prefix_can_be_copied_to_another_request(self, runtime, reference, blocks):
        text, firsts = list(range(40, 70)), blocks[:2, 0] * runtime.info.block_size
        runtime.forward(make_batch(runtime, [text[:24], [9] * 28], [0, 0], blocks[:2], []))
        runtime.copy_kv(*firsts[:, None] + np.arange(16))
        logits = runtime.forward(make_batch(runtime, [text], [16], blocks[1:2]))
        self.check(logits, expected(reference, [text], [16]))
