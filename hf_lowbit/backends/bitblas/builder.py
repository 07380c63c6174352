"""A script that has `bitblas.Matmul` build the libraries of one operator, into the current folder.

It runs in a process of its own, because importing BitBLAS rewrites `sys.path`, configures logging and leaves a
file, and a failed build can crash. It imports nothing of this package.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

CUDA_12_LIBRARIES = ("nvidia/cuda_nvrtc/lib/libnvrtc.so.12", "nvidia/cuda_runtime/lib/libcudart.so.12")
ROWS = [1, 16, 64, 128]
OPERANDS = ["A", "B", "Scale", "Zeros", "C"]
NEWEST_SOURCE = 89
"""For later architectures BitBLAS's own build fails, so they get its source for `FALLBACK_SOURCE`."""
FALLBACK_SOURCE = 80
DRIVER = "libcuda.so.1"
DRIVER_SYMBOLS = (
    "cuDeviceGetName cuFuncSetAttribute cuGetErrorName cuLaunchKernel cuMemsetD32_v2 cuModuleGetFunction "
    "cuModuleGetGlobal_v2 cuModuleLoadData cuModuleUnload cuTensorMapEncodeIm2col cuTensorMapEncodeTiled"
)
CUDA_ERROR_NO_DEVICE, TVM_CUDA = 100, 2


def provide_driver() -> None:
    """BitBLAS links against NVIDIA's driver. Where there is none, one that has no device will do for building."""
    try:
        ctypes.CDLL(DRIVER)
    except OSError:
        source = "".join(f"int {name}(void) {{ return {CUDA_ERROR_NO_DEVICE}; }}\n" for name in DRIVER_SYMBOLS.split())
        link = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{DRIVER}", "-o", "libcuda.so", "-xc", "-"]
        subprocess.run(link, input=source, text=True, check=True)
        ctypes.CDLL(os.path.abspath("libcuda.so"), ctypes.RTLD_GLOBAL)
        os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("LIBRARY_PATH")]))


class DescribedDevice:
    """Answers TVM's questions about the GPU. Untuned kernels depend on nothing but its architecture.

    BitBLAS asks while it is being imported, after its own TVM and TileLang, so this waits in `sys.meta_path`.
    """

    def __init__(self, architecture: int) -> None:
        # By TVM's numbers: it exists; threads of a block and of a warp; shared memory; version; multiprocessors.
        self.attributes = {0: 1, 1: 1024, 2: 32, 3: 48 << 10, 4: f"{architecture / 10:.1f}", 7: 108}

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "tilelang":
            functions = sys.modules["tvm.runtime._ffi_api"]
            ask = functions.GetDeviceAttr
            vars(functions)["GetDeviceAttr"] = lambda kind, index, attribute: (
                self.attributes.get(attribute) if kind == TVM_CUDA else ask(kind, index, attribute)
            )


def import_bitblas() -> Any:
    # It is linked against these, and a machine with another CUDA has them only from pip, off the loader's path.
    for library in CUDA_12_LIBRARIES:
        for path in (Path(folder, library) for folder in sys.path):
            if path.exists():
                ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
                break
    provide_driver()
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


def compile_also_for(operator: Any, architecture: str) -> None:
    """Compiles the library again, with machine code for a later GPU from the same source."""
    before, variable = operator.lib_generator.libpath, "NVCC_APPEND_FLAGS"
    flags = os.environ.get(variable, "")
    os.environ[variable] = f"{flags} -gencode arch=compute_{FALLBACK_SOURCE},code={architecture}"
    operator.lib_generator.compile_lib(with_tl=True)
    os.environ[variable] = flags
    if operator.lib_generator.libpath == before:
        sys.exit(f"nvcc did not compile BitBLAS's source for {architecture}")


def save(operator: Any, name: str, parameters: list[str]) -> None:
    source = operator.get_source()
    # The library is called through raw pointers, so another order of them must not go unnoticed.
    declared = re.search(r'extern "C" void call\((.*?)\)', source)
    found = [re.split(r"[ =]", part.partition("=")[0])[-1] for part in declared[1].split(",")] if declared else None
    if found != [*parameters, "stream"]:
        sys.exit(f"BitBLAS's library takes {found}, not {parameters} and a stream")
    if "atomicadd" in source.lower():
        sys.exit("BitBLAS's kernel splits the inputs between blocks")
    shutil.copy(operator.lib_generator.libpath, f"{name}.so")
    Path(f"{name}.cu").write_text(source)


def main(shape: list[int], architecture: str, candidates: int) -> None:
    if (source := int(architecture.removeprefix("sm_"))) > NEWEST_SOURCE:
        source = FALLBACK_SOURCE
    if not candidates:
        sys.meta_path.insert(0, DescribedDevice(source))
    bitblas = import_bitblas()
    # Otherwise the reason for a failed build is not shown.
    bitblas.set_log_level("DEBUG")
    # Untuned, a list of row counts gives one tensor-core kernel for them all, so one row gets an operator of its own.
    for name, rows, parameters in (("one_row", 1, OPERANDS), ("rows", ROWS, [*OPERANDS, "m"])):
        config, target = matmul_config(rows, *shape), f"cuda -arch=sm_{source}"
        operator = bitblas.Matmul(config, target=target, enable_tuning=False, from_database=bool(candidates))
        if candidates:
            tune(operator, candidates)
        if operator.lib is None:
            sys.exit("BitBLAS gave no library")
        if architecture != f"sm_{source}":
            compile_also_for(operator, architecture)
        save(operator, name, parameters)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
