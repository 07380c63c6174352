"""Runs the real launch code against a described GPU, compiling each kernel where it would have started it.

Usage: compile_kernels.py REQUEST_JSON. Prints a JSON line for each kernel. A process of its own, since the tests'
process has Triton's interpreter switched on.
"""

import json
import re
import sys
import types
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[4] / "benchmarks"))
# Skips the package's own `__init__`, and with it the seconds that importing Transformers takes.
package = sys.modules["hf_lowbit"] = types.ModuleType("hf_lowbit")
package.__path__ = [sys.argv[2]]

import described_gpu  # noqa: E402

from hf_lowbit.backends.bitblas.layout import padded_shape  # noqa: E402
from hf_lowbit.backends.triton import launch  # noqa: E402
from hf_lowbit.formats.scheme import Scheme  # noqa: E402
from hf_lowbit.formats.weight import PackedWeight  # noqa: E402


def report(kernel, grid, product):
    code, (registers, spilled) = kernel.asm.get("ptx") or kernel.asm["amdgcn"], described_gpu.resources(kernel)
    is_counted = kernel.name in ("decode", "batch") and kernel.metadata.target.arch in (80, 90)
    return {
        "kernel": kernel.name,
        "grid": grid,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "instructions_a_weight": is_counted and described_gpu.loop_instructions(kernel) / product.step_weights,
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma", code)),
        "float_atomics": bool(re.search(r"\b(atom|red)\.\S*f(16|32)|atomic_(pk_)?add_f", code)),
    }


def compile_for(name, layers):
    described_gpu.pretend(name)
    launches = described_gpu.launches
    for layer in layers:
        scheme = Scheme.for_shape(tuple(layer["shape"]), layer["bits"], layer["group"], code=layer["code"])
        weight, dtype = PackedWeight.empty(scheme, "cpu"), getattr(torch, layer["dtype"])
        if layer["repacked"]:
            weight = weight._replace(data=torch.empty(padded_shape(scheme).nbytes, dtype=torch.int8), layout="bitblas")
        bias, chosen = torch.empty(scheme.out_features, dtype=dtype), torch.empty(4, dtype=torch.int64)
        gain = torch.empty(1, dtype=torch.int16)
        for call, rows in layer["calls"]:
            inputs, product = torch.empty(rows, scheme.in_features, dtype=dtype), None
            if call in ("decode", "batch"):
                (product := getattr(launch, call.title())(weight, rows, 132))(inputs, weight, bias)
            elif call == "routed":
                (product := launch.Decode(weight, rows, 132))(inputs, weight, None, chosen)
            elif call == "dense":
                launch.Transform(weight, rows, scheme.padded_in)(inputs, weight, 0, gain)
                launch.dequantize(weight, inputs, coded=True, gain=gain)
            elif call == "gradient":
                launch.restore_gradient(inputs, weight, gain)
            elif call == "restore":
                restore = launch.restoring(weight, rows, scheme.out_features)
                restore.start(torch.empty(1), torch.empty(1), bias, inputs, *restore.constants, stream=0)
            else:
                launch.dequantize(weight, inputs, 0, chosen if call == "lookup" else None)
            for kernel, grid in launches:
                print(json.dumps({"target": name, "layer": layer} | report(kernel, grid, product)))
            launches.clear()


for target, wanted in json.loads(sys.argv[1]).items():
    compile_for(target, wanted)
