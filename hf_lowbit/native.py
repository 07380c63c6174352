"""The CPU core, through its C interface (`csrc/lowbit.h`)."""

import ctypes
import functools
import os
import struct
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_void_p
from importlib import metadata
from pathlib import Path

import torch

from hf_lowbit import native_abi
from hf_lowbit.native_abi import Floats, Weight
from hf_lowbit.packing import PackedWeight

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
# A `lowbit_linear` as bytes, which costs a fraction of building its nested ctypes structures.
_pack_linear = struct.Struct("5qPqPqPqqq").pack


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
        if core.lowbit_abi_version() != native_abi.VERSION:
            return "it was built from other sources"
        for name, arguments in native_abi.SIGNATURES.items():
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
    return Floats(*_float_fields(tensor))


def _float_fields(tensor: torch.Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if tensor is None else (address(tensor), tensor.nbytes, DTYPES[tensor.dtype])


def _weight_fields(weight: PackedWeight) -> tuple[int, ...]:
    scheme, data, columns = weight
    if data.dtype != torch.int8 or (columns is not None and columns.dtype != torch.int16):
        weight.check()
    column_fields = (0, 0) if columns is None else (address(columns), columns.nbytes)
    return (*scheme[:5], address(data), data.nbytes, *column_fields)


def describe(weight: PackedWeight) -> Weight:
    """One contiguous matrix. The core checks these sizes against the scheme."""
    return Weight(*_weight_fields(weight))


def matmul(inputs: torch.Tensor, weight: PackedWeight, bias: torch.Tensor | None, int8: bool) -> torch.Tensor:
    """`inputs [..., in] @ weight.T + bias`, on contiguous tensors."""
    *batch, width = inputs.shape
    scheme = weight.scheme
    if width != scheme.in_features:
        raise ValueError(f"expected inputs of [..., {scheme.in_features}], not {list(inputs.shape)}")
    layer = _pack_linear(*_weight_fields(weight), *_float_fields(bias), int8)
    outputs = inputs.new_empty((*batch, scheme.out_features))
    rows = inputs.numel() // width
    check(library().lowbit_matmul(layer, address(inputs), outputs.data_ptr(), rows, DTYPES[inputs.dtype]))
    return outputs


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
