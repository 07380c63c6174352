"""What the GPU path costs, counted with no GPU: instructions in the compiled kernels, launches, and Python's time.

python benchmarks/gpu_counts.py [--bits 4] [--targets sm_80 sm_90]
"""

import argparse
import contextlib
import statistics
import time
import timeit
from unittest import mock

import described_gpu
import torch
import triton
from described_gpu import launches
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.backends import RunOptions, checks, gpus, selection
from hf_lowbit.backends.bitblas.layout import LAYOUT
from hf_lowbit.backends.triton import launch
from hf_lowbit.formats.scheme import BLOCK, Scheme
from hf_lowbit.formats.trellis import Trellis
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods.gptq import quantize_gptq
from hf_lowbit.methods.statistics import InputStatistics
from hf_lowbit.text.tables import table

SHAPE = 14336, 4096
MULTIPROCESSORS = {"sm_80": 108, "sm_90": 132}
LLAMA_3_8B = {(4096, 4096): 64, (1024, 4096): 64, (14336, 4096): 64, (4096, 14336): 32, (128256, 4096): 1}
"""How many layers have each shape."""


def instructions_a_weight(target: str, weight: PackedWeight, rows: int) -> float:
    """Of the kernel that reads the weight: its inner loop, times its threads, over the weights of one turn."""
    described_gpu.pretend(target)
    kernel_call = (launch.Decode if rows == 1 else launch.Batch)(weight, rows, MULTIPROCESSORS[target])
    kernel_call(torch.empty(rows, weight.scheme.in_features, dtype=torch.float16), weight, None)
    kernel, _ = launches[-1]
    return described_gpu.loop_instructions(kernel) / kernel_call.step_weights


@torch.no_grad()
def eager_call(target: str, scheme: Scheme) -> tuple[int, float, float]:
    """The launches of a layer's call on one row, its seconds, and those of a tiny float layer. Neither has a bias."""
    described_gpu.pretend(target)
    tiny = nn.Linear(8, 8, bias=False)
    layer = quantize(nn.Sequential(nn.Linear(BLOCK, BLOCK, bias=False)), LowBitConfig(backend="reference"))[0]
    layer.store("weight", PackedWeight.empty(scheme, "cpu"), torch.float16)
    layer.run_options = RunOptions("triton")
    inputs, few = torch.empty(1, 1, scheme.in_features, dtype=torch.float16), torch.ones(1, 1, 8)
    gpu = gpus.Gpu(target, 0, gpus.parse_capability(target), multiprocessors=MULTIPROCESSORS[target])
    selection.forget()
    with mock.patch.object(gpus, "describe", return_value=gpu), mock.patch.object(checks, "check_matmul"):
        layer(inputs)
    launches.clear()
    layer(inputs)
    count, calls = len(launches), (lambda: layer(inputs), lambda: tiny(few))
    rounds = [[timeit.timeit(call, launches.clear, time.thread_time, 100) / 100 for call in calls] for _ in range(50)]
    packed, plain = map(statistics.median, zip(*rounds, strict=True))
    return count, packed, plain


class OperationCounter(TorchDispatchMode):
    """Counts torch's operations other than views and allocations, on tensors that have no values."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        self.count += not operation.is_view and "empty" not in operation.name()
        if operation is torch.ops.aten._local_scalar_dense.default:
            # What a healthy layer would answer: every check holds, no error code is set, and magnitudes are 1.
            return {torch.bool: True, torch.int32: 0}.get(arguments[0].dtype, 1.0)
        if operation is torch.ops.aten._to_copy.default and options.get("device") == torch.device("cpu"):
            return torch.zeros_like(arguments[0], device="cpu")
        # There is nothing to write, and torch is slow to find that out.
        if "out" in options or operation.overloadpacket.__name__.endswith("_"):
            return options.get("out", arguments[0])
        return operation(*arguments, **options)


def calibration_launches(scheme: Scheme) -> int:
    weight, gram = torch.empty(scheme.shape, device="meta"), torch.empty(2 * [scheme.in_features], device="meta")
    # Autocast knows no device without values.
    with mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext()), OperationCounter() as counter:
        quantize_gptq(weight, scheme, InputStatistics(gram, 1 << 16))
    return counter.count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--targets", nargs="+", choices=MULTIPROCESSORS, default=[*MULTIPROCESSORS])
    parser.add_argument("--parts", nargs="+", choices=(parts := ["kernels", "call", "calibration"]), default=parts)
    args = parser.parse_args()
    scheme = Scheme.for_shape(SHAPE, args.bits)
    print(f"{args.bits} bits, {SHAPE[0]} x {SHAPE[1]}, float16; Triton {triton.__version__}, torch {torch.__version__}")
    if "kernels" in args.parts:
        weights = {"": PackedWeight.empty(scheme, "cpu")}
        weights[", affine code"] = PackedWeight.empty(scheme._replace(rotation=0, code="affine"), "cpu")
        if args.bits in Trellis.widths:
            weights[", trellis code"] = PackedWeight.empty(Scheme.for_shape(SHAPE, args.bits, code="trellis"), "cpu")
        if args.bits in selection.named("bitblas").widths:
            weights[", BitBLAS's layout"] = LAYOUT.repack(weights[""])
        lines = [
            [name + kind, *(f"{instructions_a_weight(target, weight, rows):.2f}" for target in args.targets)]
            for name, rows in (("decode", 1), ("batch, up to 16 rows", 16))
            for kind, weight in weights.items()
        ]
        print(table([["Inner-loop instructions a weight", *args.targets], *lines], figures_from=1))
    for target in args.targets if "call" in args.parts else ():
        count, packed, plain = eager_call(target, scheme)
        times = f"{packed * 1e6:.1f} us of Python, {packed / plain:.2f}x a tiny nn.Linear's {plain * 1e6:.1f} us"
        print(f"One row on {target}: {count} launch, {times}")
    if "calibration" in args.parts:
        total = sum(n * calibration_launches(Scheme.for_shape(shape, args.bits)) for shape, n in LLAMA_3_8B.items())
        print(f"torch operations to round Llama-3-8B with calibration: {total / 1e6:.1f} million")


if __name__ == "__main__":
    main()
