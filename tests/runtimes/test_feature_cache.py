"""An EAGLE-3 head and its target on trees, against the head's arithmetic along each path."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from sv_backend.config import Settings
from sv_backend.startup.loading import load_models
from tests.drafters.attached.heads import Head
from tests.runtimes.contract import Tree, make_batch, tree_batch
from tests.toys import stock_model

BLOCKS = np.array([[4, 0, 2], [1, 5, 3]])


@pytest.fixture(scope="module")
def head(triple):
    return Head(stock_model(triple["target"]), "eagle-3.1", [0, 1])  # with a window of 9


@pytest.fixture(scope="module")
def runtimes(triple, head, tmp_path_factory):
    return load_pair(triple["target"], head.save(tmp_path_factory.mktemp("head")))


def load_pair(target, head, **settings):
    names = {"target": target, "draft": head, "policy": "sd", "dtype": "float32"}
    loaded = load_models(Settings(**names, max_batch_size=2, max_model_len=96, **settings))
    return loaded.runtimes["target"], loaded.runtimes["draft"]


def check_drafting(target, draft, head, guard=nullcontext):
    """Prefills up to the roots, and then, under `guard`, feeds the head a level per call."""
    trees = random_trees()
    stems = [tree.stem[:-1] for tree in trees]
    for runtime in (target, draft):
        runtime.forward(make_batch(runtime, stems, [0, 0], BLOCKS, []))
    starts, batches, fed = list(map(len, stems)), [], []
    for depth in range(1 + len(trees[0].paths[-1])):
        ends = [len(t.stem) + sum(len(path) <= depth for path in t.paths) for t in trees]
        batches.append(tree_batch(draft, trees, starts, ends, BLOCKS))
        fed += [(index, at) for index in (0, 1) for at in range(starts[index], ends[index])]
        starts = ends
    with guard():
        logits = torch.cat([draft.forward(batch) for batch in batches])
    for index, tree in enumerate(trees):
        for path in tree.paths[-4:]:
            wanted = head.logits(tree.stem, [*(tree.tokens[node] for node in path), 0])
            rows = [fed.index((index, len(tree.stem) + node)) for node in (-1, *path)]
            torch.testing.assert_close(logits.cpu()[rows], wanted, atol=2e-3, rtol=0)


def random_trees():
    rng = np.random.default_rng(0)
    return [Tree.random(rng, 29, [8] * 4 + [4] * 8), Tree.random(rng, 5, [2, 1, 3] * 4)]


def test_a_node_takes_its_parents_feature(runtimes, head):
    check_drafting(*runtimes, head)


def test_an_accepted_path_brings_its_features(runtimes, head):
    (target, draft), trees = runtimes, random_trees()
    batch = tree_batch(target, trees, [0, 0], list(map(len, trees)), BLOCKS)
    target.forward(batch)
    tree, size = trees[0], target.info.block_size
    path = len(tree.stem) + np.array(tree.paths[-1])
    target.copy_kv(batch.kv_indices(size)[path], batch.kv_indices(size, batch.position_ids)[path])

    known = [*tree.text(path[-1]), 7]
    ours = draft.forward(make_batch(draft, [known], [0], BLOCKS[:1], [len(known) - 1]))
    torch.testing.assert_close(ours, head.logits(known, [0]), atol=2e-3, rtol=0)
