"""Every Triton kernel compiles for real GPUs, from the arguments that the back end would launch it with."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hf_lowbit

pytest.importorskip("triton")

KERNELS = {"transform_inputs", "decode", "batch", "dequantize_rows", "restore_outputs"}
# What one block may use. sm_86, sm_89 and sm_120 allow 99 KiB.
SHARED_KIB = {
    "sm_70": 96,
    "sm_75": 64,
    "sm_80": 163,
    "sm_89": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx942": 64,
}
EVERY_CALL = [("decode", 1), ("batch", 16), ("batch", 32), ("batch", 64), ("dequantize", 64), ("lookup", 4)]


def layer(calls, bits=4, shape=(4096, 11008), group=32, dtype="float16", portable=False, repacked=False):
    return dict(calls=calls, bits=bits, shape=shape, group=group, dtype=dtype, portable=portable, repacked=repacked)


def compile_and_check(target, layers):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("scripts") / "compile_kernels.py"
    command = [sys.executable, script, json.dumps({target: layers}), Path(hf_lowbit.__file__).parent]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    for report in reports:
        assert report["shared"] <= min(SHARED_KIB[target], 99) * 1024, report
        assert report["spilled"] == 0, report
        assert report["tensor_cores"] == (report["kernel"] == "batch"), report
        # Sums by atomics would depend on timing.
        assert not report["float_atomics"], report
        assert all(extent < 65536 for extent in report["grid"][1:]), report
    return [report["kernel"] for report in reports]


@pytest.mark.parametrize(("target", "dtype"), [("sm_80", "float16"), ("sm_90", "bfloat16"), ("gfx942", "bfloat16")])
def test_every_kernel_compiles(target, dtype):
    calls = [("decode", 1), ("batch", 64), ("dequantize", 64), ("restore", 1)]
    kernels = compile_and_check(target, [layer(calls, dtype=dtype)])
    assert set(kernels) == KERNELS
    # The column scale and the rotation take one launch before each product, and nothing follows it.
    assert kernels[:4] == ["transform_inputs", "decode", "transform_inputs", "batch"]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_width_and_layout_compiles(target):
    layers = [
        layer(EVERY_CALL, bits, group=(32, 64, 128)[bits % 3], dtype=("float16", "bfloat16")[bits % 2])
        for bits in range(2, 9)
    ]
    layers += [layer(EVERY_CALL, bits, repacked=True) for bits in (2, 4)]
    layers += [layer(EVERY_CALL, 3, (33, 7)), layer(EVERY_CALL, 8, (50257, 3420), -1, portable=True)]
    layers += [layer([("decode", 1), ("dequantize", 8)], dtype="float32")]
    layers += [
        layer([("routed", 4), ("dequantize", 8)], shape=(8, 1536, 2048), portable=flag) for flag in (False, True)
    ]
    assert set(compile_and_check(target, layers)) == KERNELS - {"restore_outputs"}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_70", "sm_75", "sm_89", "sm_100", "sm_120"])
def test_older_and_newer_gpus_compile(target):
    calls = [call for call in EVERY_CALL if call[0] != "batch" or target not in ("sm_70", "sm_75")]
    assert "decode" in compile_and_check(target, [layer(calls), layer(calls, 6, group=64)])
