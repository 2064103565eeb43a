"""What can cross between ranks, and what cannot."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from sv_backend import SamplingParams
from sv_backend.config import Settings
from sv_backend.errors import GenerationError, SetupError
from sv_backend.parallel.group import Group, LostRankError
from sv_backend.parallel.rank_info import RankInfo
from sv_backend.parallel.wire import WireError, decode, encode
from sv_backend.parallel.worker import Worker
from sv_backend.request import Request
from sv_backend.runtimes.base import RuntimeInfo
from sv_backend.scheduling.blocks import BlockPool
from sv_backend.scheduling.slots import SlotTable

KEYS = st.integers() | st.text("aé\udc9b\x00")
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.binary() | KEYS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(VALUES)
def test_plain_values_keep_their_types(value):
    assert repr(decode(encode(value))) == repr(value)


def test_records_and_extreme_numbers_arrive_equal():
    message = [
        (np.inf, -np.inf, np.nan, 2**64 - 1, -(2**70), frozenset({3})),
        (torch.device("cuda:1"), SetupError("no room"), GenerationError("cut")),
        RuntimeInfo(1, 2, 3, 4, 5, 6, buckets=(8, 16), feature_dtype=torch.bfloat16),
        Settings(target="t", max_batch_size=3),
    ]
    assert repr(decode(encode(message))) == repr(message)
    assert repr(decode(encode([np.int64(3), np.float32(0.5), np.True_]))) == "[3, 0.5, True]"


@pytest.mark.parametrize("dtype", [bool, np.int32, np.int64, np.uint64, np.float16, np.float32])
def test_arrays_arrive_equal_and_writable(dtype):
    whole = np.arange(24).astype(dtype).reshape(2, 3, 4)
    for array in (whole, whole.T[::2], whole[:, :0], whole[0, 0, 1, ...]):
        copy = decode(encode(array))
        np.testing.assert_array_equal(copy, array, strict=True)
        assert copy.flags.writeable


def test_a_request_fills_the_same_slot_without_its_texts():
    numbers = {"max_tokens": None, "temperature": 0.7, "top_k": 3, "presence_penalty": 1}
    params = SamplingParams(**numbers, cache_salt="secret", stop=["secret"])
    request = Request([1, 2, 3], params, 2**64 - 1, frozenset({5}), output=[4])
    data = encode(request)
    assert b"secret" not in data
    mine, theirs = (SlotTable(BlockPool(4, 16), 1, 64) for _ in range(2))
    mine.fill(0, request)
    theirs.fill(0, decode(data))
    for column in ("tokens", "lengths", "limits", "sampling", "stop_ids"):
        np.testing.assert_array_equal(getattr(theirs, column), getattr(mine, column))


@dataclass
class Stranger:
    field: int = 0


@pytest.mark.parametrize("value", [Stranger(), print, np.array([None]), torch.zeros(1)])
def test_other_values_cannot_be_sent(value):
    with pytest.raises(TypeError, match="Ranks"):
        encode([value])


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps([1, 2]),
        msgpack.packb([msgpack.ExtType(0, b"Stranger"), 1]),
        msgpack.packb([msgpack.ExtType(0, b"ndarray"), "|O", bytes(8), 1]),
        encode(np.zeros(4))[:-5],
    ],
    ids=["pickle", "unregistered", "objects", "cut"],
)
def test_other_bytes_are_refused(data):
    with pytest.raises(WireError):
        decode(data)


def test_a_rank_runs_only_its_commands():
    with pytest.raises(WireError, match="no command '__init__'"):
        Worker(None).execute("__init__", (None,))


def test_a_process_without_the_key_is_not_taken_for_a_rank():
    store, elsewhere = HashStore(), HashStore()
    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: Group(store, RankInfo(rank, 2, rank, 2)), range(2)))
        list(pool.map(Group.authenticate, groups))
        elsewhere.set("key", "another")
        groups[1]._store = elsewhere
        for attempt in [pool.submit(group.authenticate) for group in groups]:
            assert isinstance(attempt.exception(), LostRankError)
