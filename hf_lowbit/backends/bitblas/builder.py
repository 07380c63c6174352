"""A script that has `bitblas.Matmul` build the libraries of one operator, into the current folder.

It runs in a process of its own, because importing BitBLAS rewrites `sys.path`, configures logging and leaves a
file, and a failed build can crash. It imports nothing of this package.
"""

import ctypes
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

CUDA_12_LIBRARIES = ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cuda_runtime/lib/libcudart.so.12")
ROWS = [1, 16, 64, 128]
OPERANDS = ["A", "B", "Scale", "Zeros", "C"]


def import_bitblas() -> Any:
    # It is linked against these, and a machine with another CUDA has them only from pip, off the loader's path.
    for library in CUDA_12_LIBRARIES:
        for path in (Path(folder, library) for folder in sys.path):
            if path.exists():
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                break
    import bitblas

    return bitblas


def matmul_config(rows: int | list[int], bits: int, group_size: int, out_features: int, in_features: int) -> Any:
    return import_bitblas().MatmulConfig(
        M=rows,
        N=out_features,
        K=in_features,
        A_dtype="float16",
        W_dtype=f"uint{bits}",
        accum_dtype="float32",
        out_dtype="float32",
        group_size=group_size,
        with_scaling=True,
        with_zeros=True,
        zeros_mode="original",
        fast_decoding=True,
        # One layout of the weight for every number of rows.
        propagate_a=False,
        propagate_b=False,
    )


def tune(operator: Any, candidates: int) -> None:
    """Tunes without splitting the inputs between blocks, which BitBLAS does with a race."""
    apply_config = operator.scheduler.apply_config

    def apply_unsplit(hint: Any, *args: Any, **kwargs: Any) -> Any:
        hint.split_k_factor = 1
        return apply_config(hint, *args, **kwargs)

    operator.scheduler.apply_config = apply_unsplit
    operator.hardware_aware_finetune(topk=candidates)


def save(operator: Any, name: str, parameters: list[str]) -> None:
    if operator.lib is None:
        sys.exit("BitBLAS gave no library")
    source = operator.get_source()
    # The library is called through raw pointers, so another order of them must not go unnoticed.
    declared = re.search(r'extern "C" void call\((.*?)\)', source)
    found = [re.split(r"[ =]", part.partition("=")[0])[-1] for part in declared[1].split(",")] if declared else None
    if found != [*parameters, "stream"]:
        sys.exit(f"BitBLAS's library takes {found}, not {parameters} and a stream")
    if "atomicadd" in source.lower():
        sys.exit("BitBLAS's kernel splits the inputs between blocks")
    shutil.copy(operator.libpath, f"{name}.so")
    Path(f"{name}.cu").write_text(source)


def main(shape: list[int], architecture: str, candidates: int) -> None:
    bitblas = import_bitblas()
    # Otherwise the reason for a failed build is not shown.
    bitblas.set_log_level("DEBUG")
    # Untuned, a list of row counts gives one tensor-core kernel for them all, so one row gets an operator of its own.
    for name, rows, parameters in (("one_row", 1, OPERANDS), ("rows", ROWS, [*OPERANDS, "m"])):
        config, target = matmul_config(rows, *shape), f"cuda -arch={architecture}"
        operator = bitblas.Matmul(config, target=target, enable_tuning=False, from_database=bool(candidates))
        if candidates:
            tune(operator, candidates)
        save(operator, name, parameters)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
