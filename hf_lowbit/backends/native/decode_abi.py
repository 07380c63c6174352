"""The structures and functions of `csrc/lowbit_decode.h`, for ctypes."""

import ctypes
import enum
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

from hf_lowbit.backends.native.abi import Floats, integers

ROTATED_INT8, INT8_OVERREAD, SCALE_BYTES = 3, 18, 4
MAX_TAPS, MAX_EXPERTS = 8, 1024
MOST_DECODED_TOKENS = 17
CACHE_FULL = 6

Activation = enum.IntEnum("Activation", "IDENTITY SILU GELU_TANH SIGMOID GELU", start=0)
Kind = enum.IntEnum(
    "Kind",
    "LOAD STORE NORM ROTATE ACTIVATE ADD DEINTERLEAVE CLAMP MATMUL DENSE ATTEND CROSS_ATTEND EXPERTS CONVOLVE RECUR",
    start=0,
)


class Heads(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("dtype batch_stride head_stride token_stride"))


class Mask(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("batch_stride query_stride"))


class Attention(ctypes.Structure):
    _fields_ = (
        *((name, Heads) for name in ("queries", "keys", "values", "outputs")),
        *integers("batch heads key_heads head_size query_count key_count"),
        ("scale", c_double),
        ("softcap", c_double),
        ("sinks", Floats),
        ("causal", c_int64),
        ("mask", Mask),
    )


class Operand(ctypes.Structure):
    _fields_ = integers("place stride start width")


class Operation(ctypes.Structure):
    _fields_ = (
        ("kind", c_int64),
        *((name, Operand) for name in ("target", "first", "second", "third")),
        *integers("size count variant"),
        *((name, c_double) for name in ("scale", "limit", "epsilon")),
        ("weight", Floats),
        ("bias", Floats),
        ("linears", c_void_p),
    )


class Program(ctypes.Structure):
    _fields_ = (("operations", c_void_p), *integers("count row_floats"))


class Rows(ctypes.Structure):
    _fields_ = (("data", c_void_p), *integers("dtype batch_stride token_stride width"))


class Paging(ctypes.Structure):
    _fields_ = (("written", c_void_p), ("read", c_void_p), ("slots", c_int64))


class Cache(ctypes.Structure):
    _fields_ = (("keys", Heads), ("values", Heads), *integers("start end capacity dropped window"))


class Memory(ctypes.Structure):
    _fields_ = (
        ("cache", POINTER(Cache)),
        ("encoder_cache", POINTER(Cache)),
        ("convolution_state", Floats),
        ("recurrent_state", Floats),
    )


class Segment(ctypes.Structure):
    _fields_ = (*integers("sequences tokens is_prefill"), ("memories", c_void_p))


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, Rows) for name in ("side_inputs", "cos", "sin")),
        ("mask", Mask),
        ("mask_keys", c_int64),
        ("paging", Paging),
    )


class Layer(ctypes.Structure):
    _fields_ = (("program", c_void_p), ("arguments", c_void_p))


class Step(ctypes.Structure):
    _fields_ = (
        *integers("batch tokens"),
        ("layers", c_void_p),
        ("segments", c_void_p),
        *integers("layer_count segment_count"),
        *((name, Rows) for name in ("inputs", "hidden", "outputs")),
        ("registers", c_void_p),
        *integers("first_operation end_operation"),
    )


SIGNATURES: dict[str, list[Any]] = {
    "lowbit_attend_heads": [c_void_p],
    "lowbit_copy_heads": [POINTER(Heads), POINTER(Heads), c_int64, c_int64, c_int64, c_int64],
    "lowbit_check_program": [POINTER(Program)],
    "lowbit_forward": [c_void_p],
}
