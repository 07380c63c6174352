"""The structures and functions of `csrc/lowbit.h`, for ctypes."""

import ctypes
from ctypes import POINTER, c_double, c_int, c_int64, c_void_p
from typing import Any

VERSION = 1


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, c_int64) for name in names.split()]


class Floats(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64), ("dtype", c_int64))


class Weight(ctypes.Structure):
    _fields_ = (
        *_integers("bits group_size rotation out_features in_features"),
        ("data", c_void_p),
        ("data_bytes", c_int64),
        ("column_scale", c_void_p),
        ("column_scale_bytes", c_int64),
    )


class Linear(ctypes.Structure):
    _fields_ = (("weight", Weight), ("bias", Floats), ("int8_activations", c_int64))


class Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), *_integers("dtype batch_stride head_stride token_stride"))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, Heads) for name in ("queries", "keys", "values", "outputs")),
        *_integers("batch heads key_heads head_size query_count key_count"),
        ("scale", c_double),
        ("causal", c_int64),
        ("mask", c_void_p),
        *_integers("mask_batch_stride mask_query_stride"),
    )


class Norm(ctypes.Structure):
    _fields_ = (("weight", Floats), ("epsilon", c_double))


class DecoderLayer(ctypes.Structure):
    _fields_ = (
        *((name, Linear) for name in ("query", "key", "value", "output", "gate", "up", "down")),
        *((name, Norm) for name in ("attention_norm", "mlp_norm", "query_norm", "key_norm")),
        *_integers("heads key_heads head_size"),
        ("scale", c_double),
    )


class DecoderStep(ctypes.Structure):
    _fields_ = (
        *_integers("dtype batch tokens width past capacity"),
        *((name, c_void_p) for name in ("inputs", "outputs", "cos", "sin")),
        ("angle_batch_stride", c_int64),
        *((name, c_void_p) for name in ("keys", "values", "mask")),
        ("mask_batch_stride", c_int64),
    )


SIGNATURES: dict[str, list[Any]] = {
    "lowbit_set_executor": [c_void_p],
    "lowbit_instruction_set": [c_int],
    "lowbit_use_instruction_set": [c_int],
    "lowbit_matmul": [c_void_p, c_void_p, c_void_p, c_int64, c_int64],
    "lowbit_attend": [POINTER(Attention)],
    "lowbit_decode": [POINTER(DecoderLayer), POINTER(DecoderStep)],
    "lowbit_dequantize": [POINTER(Weight), c_void_p, c_int64, POINTER(Floats)],
    "lowbit_quantize": [POINTER(Weight), POINTER(Floats), c_void_p, c_int64],
    "lowbit_powers": [POINTER(Floats)] * 4,
}
