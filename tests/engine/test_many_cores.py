"""Counts the pieces into which a decoding step is cut for 32 threads."""

import ctypes

import numpy as np
import pytest
import torch
from decoding import in_steps, packed
from tiny import TOKENS
from transformers import DynamicCache

from hf_lowbit.backends import native
from hf_lowbit.backends.native import abi

THREADS, DEPTH = 32, 4096
ONE_KV_HEAD = dict(num_hidden_layers=1, hidden_size=1024, num_attention_heads=8, num_key_value_heads=1, head_dim=128)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen2", dict(intermediate_size=1024)),
        ("qwen3_moe", dict(num_experts=8, num_experts_per_tok=8, moe_intermediate_size=128, mlp_only_layers=[])),
    ],
)
def test_attention_and_each_wave_of_matmuls_have_a_piece_for_every_thread(family, fields):
    model, states = packed(family, int8=True, kv_bits=8, **ONE_KV_HEAD, **fields), torch.randn(1, 1, DEPTH, 128)

    def token():
        cache = DynamicCache(config=model.config)
        cache.update(states, states, 0)
        in_steps(model, TOKENS[:1, :1], [1], cache)
        recording.count = 0
        return in_steps(model, TOKENS[:1, 1:2], [1], cache)

    pieces = np.zeros((1 << 14, 3), np.int64)
    recording = abi.Recording(THREADS, pieces.ctypes.data, len(pieces))
    expected = token()
    native.check(native.core().lowbit_record(ctypes.byref(recording)))
    try:
        assert torch.equal(token(), expected)
    finally:
        native.core().lowbit_record(None)
    counts = np.unique(pieces[: recording.count, 0], return_counts=True)[1]
    # Queries, keys and values; attention; the output projection; gate and up; down.
    assert (counts >= THREADS).sum() >= 5, counts
