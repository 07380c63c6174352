"""Stand-ins for the one thing that CI lacks, a GPU."""

import ctypes
import importlib.util
import os
import pickle
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest
import torch

from hf_lowbit.backends import dispatch, gpus, selection
from hf_lowbit.backends.bitblas import backend as bitblas_backend
from hf_lowbit.backends.bitblas import cache as bitblas_cache
from hf_lowbit.backends.bitblas.builder import DRIVER_SYMBOLS
from hf_lowbit.backends.bitblas.layout import Shape
from hf_lowbit.backends.triton.backend import is_interpreted, kernels

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture(autouse=True)
def fresh_backends(request, tmp_path, monkeypatch):
    """Tests on a real GPU share the user's cache, so that each operator is built once."""
    if request.node.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            request.getfixturevalue("interpreter")
        yield
        return
    monkeypatch.setenv(gpus.CACHE_VARIABLE, str(tmp_path / "cache"))
    selection.forget(), dispatch.forget()
    yield
    selection.forget(), dispatch.forget()


@pytest.fixture
def interpreter(monkeypatch):
    pytest.importorskip("triton")
    if not is_interpreted(torch.device("cpu")):
        pytest.skip("Triton compiles for this machine's GPU, where `make test-gpu` runs the same kernels")
    from triton.runtime import interpreter

    # It patches Triton's language anew at every call inside a kernel, which takes most of its time.
    patch, start, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (module := function.__module__) not in scopes:
            scopes[module] = patch(function)
            # Triton 3.6's own converts in a way that NumPy refuses from 2.4 on.
            scopes[module].set_attr(interpreter.tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        return scopes[module]

    def launch(self, *args, **options):
        scopes.clear()
        return start(self, *args, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(capability)` has the device query call every device such a GPU, and `pretend(None)` none."""

    def describe_as(capability, *, installed=("triton", "bitblas"), nvcc=True, is_amd=False):
        gpu = capability and gpus.Gpu("Described GPU", 0, gpus.parse_capability(capability), None, 2, is_amd)
        monkeypatch.setattr(gpus, "describe", lambda device: None if device.type == "meta" else gpu)
        monkeypatch.setattr(gpus, "is_installed", lambda package: package in installed)
        # Any program that answers `--version` will do where nothing is compiled.
        monkeypatch.setattr(gpus, "find_nvcc", lambda: (shutil.which("nvcc") or sys.executable) if nvcc else None)
        selection.choose.cache_clear()
        return gpu

    return describe_as


@pytest.fixture(scope="session")
def bitblas_environment(tmp_path_factory):
    """The variables under which BitBLAS imports with no GPU: a driver that has no device, and a described one."""
    if importlib.util.find_spec("bitblas") is None:
        pytest.skip("BitBLAS is not installed")
    folder = tmp_path_factory.mktemp("driver")
    source = "".join(f"int {symbol}(void) {{ return 100; }}\n" for symbol in DRIVER_SYMBOLS.split())
    link = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", "-xc", "-"]
    subprocess.run(link, input=source, text=True, check=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    added = {"LD_LIBRARY_PATH": folder, "LIBRARY_PATH": folder, "PYTHONPATH": SCRIPTS}
    return {name: os.pathsep.join(filter(None, [str(path), os.environ.get(name)])) for name, path in added.items()}


@pytest.fixture(scope="session")
def real_bitblas(bitblas_environment, tmp_path_factory):
    """Calls a function of `scripts/bitblas_on_cpu.py`."""
    command = [sys.executable, SCRIPTS / "bitblas_on_cpu.py", bitblas_cache.BUILDER]
    options = dict(env=os.environ | bitblas_environment, cwd=tmp_path_factory.mktemp("bitblas"))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as server:

        def call(name, shape, *arrays):
            pickle.dump((name, (tuple(shape), *arrays)), server.stdin)
            server.stdin.flush()
            return pickle.load(server.stdout)

        yield call


def _array(pointer, dtype, *shape):
    memory = (ctypes.c_char * (numpy.prod(shape) * numpy.dtype(dtype).itemsize)).from_address(pointer.value)
    return numpy.frombuffer(memory, dtype).reshape(shape)


@pytest.fixture
def bitblas_gpu(interpreter, pretend, real_bitblas, monkeypatch):
    """An sm_80 on which an operator's library is BitBLAS's own definition of its product, built for the CPU.

    It gets the raw pointers that the CUDA library would. `calls` lists the rows of each call, `built` each build,
    and `fault`, if set, changes each result.
    """
    pretend((8, 0))
    seen = types.SimpleNamespace(calls=[], built=[], fault=None)

    def run_builder(job, tuned, folder):
        seen.built.append(job.shape)
        folder.mkdir()
        for name in bitblas_cache.LIBRARIES:
            (folder / name).write_text(name)
        (folder / bitblas_cache.CHECKSUM).write_text(bitblas_cache._checksum(folder))

    def load_library(path):
        out_features, in_features, bits, group_size = map(int, re.findall(r"\d+", path.parent.name))
        shape = Shape(bits, group_size, out_features, in_features)

        def call(inputs, codes, scales, zeros, products, *rows_and_stream):
            assert len(rows_and_stream) == (1 if path.name == "one_row.so" else 2)
            assert rows_and_stream[-1].value == 77
            rows = 1 if path.name == "one_row.so" else rows_and_stream[0].value
            seen.calls.append(rows)
            result = real_bitblas(
                "product",
                shape,
                _array(inputs, numpy.float16, rows, in_features),
                _array(codes, numpy.int8, out_features, in_features * bits // 8),
                *(_array(grid, numpy.float16, out_features, shape.groups) for grid in (scales, zeros)),
            )
            result = seen.fault(result) if seen.fault else result
            _array(products, numpy.float32, *result.shape)[:] = result

        return types.SimpleNamespace(call=call)

    monkeypatch.setattr(bitblas_cache, "_run_builder", run_builder)
    monkeypatch.setattr(bitblas_backend, "load_library", load_library)
    # The interpreter takes 40 ms a row.
    monkeypatch.setattr(bitblas_backend, "CHECKED_ROWS", (1, 2))
    monkeypatch.setattr(kernels(), "stream_query", lambda device: lambda: 77)
    return seen
