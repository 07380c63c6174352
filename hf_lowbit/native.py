"""The CPU core, through its C interface (`csrc/lowbit.h`)."""

import ctypes
import functools
import os
from collections.abc import Sequence
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from hf_lowbit.packing import PackedWeight

ABI_VERSION = 1
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
HEAD_MULTIPLE, MAX_HEAD_SIZE = 16, 1024
ISA_VARIABLE = "HF_LOWBIT_ISA"
LIBRARY_NAMES = ("liblowbit_core.so", "liblowbit_core.dll")
TORCH_LIBRARY_NAMES = ("libtorch_cpu.so", "libtorch_cpu.dylib", "torch_cpu.dll")
ERRORS: dict[int, tuple[type[Exception], str]] = {
    1: (ValueError, "the CPU core was given an impossible scheme"),
    2: (ValueError, "the CPU core was given a tensor whose size disagrees with the layer"),
    3: (IndexError, "index out of range in the embedding"),
    4: (MemoryError, "the CPU core ran out of memory"),
}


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


def _library_path() -> Path:
    folders = [Path(__file__).parent]
    # An editable install keeps the sources in the checkout and the built core beside the package's metadata.
    folders += [Path(str(found.locate_file("hf_lowbit"))) for found in metadata.distributions(name="hf_lowbit")]
    for path in (folder / name for folder in folders for name in LIBRARY_NAMES):
        if path.exists():
            return path
    raise OSError(f"{LIBRARY_NAMES[0]} is not in {folders[0]}")


def _torch_executor() -> c_void_p:
    """torch's own thread pool: a second pool would fight it for the cores."""
    for path in (Path(torch.__file__).parent / "lib" / name for name in TORCH_LIBRARY_NAMES):
        if path.exists():
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, c_void_p)
    return ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, c_void_p)


@functools.cache
def _load() -> ctypes.CDLL | str:
    try:
        core = ctypes.CDLL(str(_library_path()))
        if core.lowbit_abi_version() != ABI_VERSION:
            return "it was built from other sources"
        for name, arguments in SIGNATURES.items():
            getattr(core, name).argtypes = arguments
        core.lowbit_instruction_set.restype = c_char_p
        core.lowbit_set_executor(_torch_executor())
    except (OSError, AttributeError) as error:
        return str(error)
    if requested := os.environ.get(ISA_VARIABLE):
        _use(core, requested)
    return core


def load_error() -> str | None:
    """Why the core cannot be used, or `None` if it can."""
    loaded = _load()
    return loaded if isinstance(loaded, str) else None


def library() -> ctypes.CDLL:
    loaded = _load()
    if isinstance(loaded, str):
        raise RuntimeError(f"the CPU core cannot be loaded: {loaded}")
    return loaded


def _names(core: ctypes.CDLL) -> list[str]:
    names: list[str] = []
    while name := core.lowbit_instruction_set(len(names)):
        names.append(name.decode())
    return names


def _use(core: ctypes.CDLL, name: str) -> None:
    if name not in (names := _names(core)):
        raise ValueError(f"{ISA_VARIABLE} must be one of {', '.join(names)} on this machine, not {name!r}")
    core.lowbit_use_instruction_set(names.index(name))


def instruction_sets() -> list[str]:
    """The kernels that can run here, fastest first. Empty if the core cannot be loaded."""
    return [] if load_error() else _names(library())


def active_instruction_set() -> str | None:
    return None if load_error() else _names(library())[library().lowbit_active_instruction_set()]


def use_instruction_set(name: str) -> None:
    """For the whole process; meant for tests and benchmarks."""
    _use(library(), name)


def check(status: int) -> None:
    if status:
        kind, message = ERRORS[status]
        raise kind(message)


def takes(tensor: torch.Tensor) -> bool:
    """Whether the core is there and can read this float tensor, once it is contiguous."""
    return tensor.is_cpu and tensor.dtype in DTYPES and load_error() is None


def address(tensor: torch.Tensor) -> int:
    """Where a tensor's bytes start. The caller keeps the tensor alive."""
    pointer = tensor.data_ptr()
    # A tensor that only wraps others, such as a DTensor, reports sizes but has no memory.
    if not (tensor.is_cpu and tensor.is_contiguous() and (pointer or not tensor.numel())):
        raise ValueError(
            f"the CPU core needs plain contiguous CPU tensors, not a {type(tensor).__name__} on {tensor.device}"
        )
    return pointer


def floats(tensor: torch.Tensor | None) -> Floats:
    return Floats() if tensor is None else Floats(address(tensor), tensor.nbytes, DTYPES[tensor.dtype])


def describe(weight: PackedWeight) -> Weight:
    """One contiguous matrix. The core checks these sizes against the scheme."""
    scheme, data, columns = weight
    if data.dtype != torch.int8 or (columns is not None and columns.dtype != torch.int16):
        weight.check()
    column_fields = (None, 0) if columns is None else (address(columns), columns.nbytes)
    return Weight(*scheme[:5], address(data), data.nbytes, *column_fields)


def dequantize(weight: PackedWeight, outputs: torch.Tensor, indices: torch.Tensor | None = None) -> None:
    """Writes the rows `indices` of one matrix, or all of them, to `outputs`."""
    rows = None if indices is None else indices.to(torch.int64).contiguous()
    pointer, count = (None, weight.scheme.out_features) if rows is None else (address(rows), rows.numel())
    if count:
        check(library().lowbit_dequantize(describe(weight), pointer, count, floats(outputs)))


def quantize(target: PackedWeight, source: torch.Tensor, candidates: Sequence[tuple[float, float]]) -> None:
    """Fills the data of one matrix. With no column scale in `target`, the source is taken as already transformed."""
    source = source.contiguous()
    pairs = (ctypes.c_float * (2 * len(candidates)))(*(value for pair in candidates for value in pair))
    check(library().lowbit_quantize(describe(target), floats(source), byref(pairs), len(candidates)))


def powers(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With the columns divided by `scale`: each row's mean square, and each column's once rows are normalised."""
    weight, scale = weight.contiguous(), scale.float().contiguous()
    row_power, column_power = scale.new_empty(len(weight)), torch.empty_like(scale)
    check(library().lowbit_powers(*map(floats, (weight, scale, row_power, column_power))))
    return row_power, column_power
