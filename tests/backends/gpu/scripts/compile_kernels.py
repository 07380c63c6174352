"""Runs the real launch code against a described GPU, compiling each kernel where it would have started it.

Usage: compile_kernels.py REQUEST_JSON. Prints a JSON line for each kernel. A process of its own, since the tests'
process has Triton's interpreter switched on.
"""

import json
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

# Skips the package's own `__init__`, and with it the seconds that importing Transformers takes.
package = sys.modules["hf_lowbit"] = types.ModuleType("hf_lowbit")
package.__path__ = [sys.argv[2]]

from hf_lowbit.backends.bitblas.layout import padded_shape  # noqa: E402
from hf_lowbit.backends.triton import launch  # noqa: E402
from hf_lowbit.formats.scheme import Scheme  # noqa: E402
from hf_lowbit.formats.weight import PackedWeight  # noqa: E402

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (70, 75, 80, 86, 89, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


def spilled_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size:\s*(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_for(name, layers):
    driver = types.SimpleNamespace(
        get_current_device=lambda: name, get_current_stream=lambda _: 0, get_current_target=lambda: TARGETS[name]
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
        report = {
            "target": name,
            "layer": layer,
            "kernel": kernel.name,
            "grid": grid,
            "shared": kernel.metadata.shared,
            "spilled": spilled_bytes(kernel),
            "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma", code)),
            "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32)|atomic_(pk_)?add_f", code)),
        }
        print(json.dumps(report), flush=True)

    run, JITFunction.run = JITFunction.run, compile_only
    for layer in layers:
        scheme = Scheme.for_shape(tuple(layer["shape"]), layer["bits"], layer["group"], portable=layer["portable"])
        weight, dtype = PackedWeight.empty(scheme, "cpu"), getattr(torch, layer["dtype"])
        if layer["repacked"]:
            weight = weight._replace(data=torch.empty(padded_shape(scheme).nbytes, dtype=torch.int8), layout="bitblas")
        bias, chosen = torch.empty(scheme.out_features, dtype=dtype), torch.empty(4, dtype=torch.int64)
        for call, rows in layer["calls"]:
            inputs = torch.empty(rows, scheme.in_features, dtype=dtype)
            if call in ("decode", "batch"):
                getattr(launch, call)(inputs, weight, bias, 132)
            elif call == "routed":
                launch.decode(inputs, weight, None, 132, chosen)
            elif call == "restore":
                launch.restore(torch.empty(rows, scheme.out_features), torch.empty(rows), weight, bias, inputs)
            else:
                launch.dequantize(weight, inputs, 0, chosen if call == "lookup" else None)
    JITFunction.run = run


for target, wanted in json.loads(sys.argv[1]).items():
    compile_for(target, wanted)
