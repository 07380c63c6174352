"""The structures and functions of `csrc/lowbit_decode.h`, for ctypes."""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

from hf_lowbit.native.abi import Floats, Linear, integers


class Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("dtype batch_stride head_stride token_stride"))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, Heads) for name in ("queries", "keys", "values", "outputs")),
        *integers("batch heads key_heads head_size query_count key_count"),
        ("scale", c_double),
        ("causal", c_int64),
        ("mask", c_void_p),
        *integers("mask_batch_stride mask_query_stride"),
    )


class Norm(ctypes.Structure):
    _fields_ = (("weight", Floats), ("epsilon", c_double))


class DecoderLayer(ctypes.Structure):
    _fields_ = (
        *((name, Linear) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, Norm) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *integers("heads key_heads head_size"),
        ("scale", c_double),
    )


class DecoderStep(ctypes.Structure):
    _fields_ = (
        *integers("dtype batch tokens width past capacity"),
        *((name, c_void_p) for name in ("inputs", "outputs", "cos", "sin")),
        ("angle_batch_stride", c_int64),
        *((name, c_void_p) for name in ("keys", "values", "mask")),
        ("mask_batch_stride", c_int64),
    )


SIGNATURES: dict[str, list[Any]] = {
    "lowbit_attend": [POINTER(Attention)],
    "lowbit_decode": [POINTER(DecoderLayer), POINTER(DecoderStep)],
}
