"""The CPU kernels against memory bandwidth, and every width against torch's float layers.

python benchmarks/cpu_kernels.py [--plot docs/cpu-speed.png] [--no-int8-activations]
"""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
from torch import nn

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.backends import native
from hf_lowbit.formats.scheme import WIDTHS
from hf_lowbit_cli.bench.kernel_timing import in_turns, timer

CPU = torch.device("cpu")
SHAPES = ((576, 576), (1536, 576), (4096, 4096), (4096, 14336))
ROWS = (1, 2, 4, 8, 16, 32, 64, 512, 2048)
BEYOND_CACHE = 256 << 20
Speedups = dict[tuple[int, int], dict[int, dict[int, float]]]


def packed_layer(layer: nn.Linear, bits: int, int8: bool) -> nn.Module:
    return quantize(nn.Sequential(copy.deepcopy(layer)), LowBitConfig(bits, int8_activations=int8))[0]


def calls(layers: list[nn.Module], inputs: torch.Tensor) -> list[Callable[[], object]]:
    return [functools.partial(layer, inputs) for layer in layers]


def one_row(rounds: int, int8: bool) -> None:
    layer, inputs, block = nn.Linear(4096, 8192, bias=False), torch.randn(1, 4096), torch.ones(BEYOND_CACHE // 2)
    timers = {"sum": timer([block.sum], CPU), "mv": timer([lambda: block.view(-1, 4096) @ inputs[0]], CPU)}
    sizes = {}
    for bits in (2, 3, 4, 8):
        layers = [packed_layer(layer, bits, int8)]
        sizes[bits] = sum(tensor.nbytes for tensor in layers[0].parameters())
        layers += [packed_layer(layer, bits, int8) for _ in range(BEYOND_CACHE // sizes[bits])]
        timers[str(bits)] = timer(calls(layers, inputs), CPU)
    seconds = in_turns(timers, 5 * rounds)
    bandwidth = block.nbytes / min(seconds["sum"], seconds["mv"])
    print(f"One row of 8192 x 4096, beyond the cache. torch reads {bandwidth / 1e9:.1f} GB/s.")
    for bits, size in sizes.items():
        taken = seconds[str(bits)]
        print(f"  {bits} bits: {size / taken / bandwidth:.0%} of that, {seconds['4'] / taken:.2f}x the speed of 4 bits")


def against_float(rounds: int, int8: bool) -> Speedups:
    print(f"Speed over the faster of float32 and bfloat16, the least of all widths. Rows: {ROWS}")
    speedups: Speedups = {}
    for shape in SHAPES:
        wide = nn.Linear(shape[1], shape[0], bias=False)
        narrow, packed = copy.deepcopy(wide).bfloat16(), {bits: packed_layer(wide, bits, int8) for bits in WIDTHS}
        speedups[shape] = {bits: {} for bits in WIDTHS}
        for rows in ROWS:
            inputs, repeats = torch.randn(rows, shape[1]), max(1, 10**8 // (rows * wide.weight.numel()))
            timers = {str(bits): timer(calls([layer] * repeats, inputs), CPU) for bits, layer in packed.items()}
            timers["float32"] = timer(calls([wide] * repeats, inputs), CPU)
            timers["bfloat16"] = timer(calls([narrow] * repeats, inputs.bfloat16()), CPU)
            seconds = in_turns(timers, rounds)
            for bits in WIDTHS:
                speedups[shape][bits][rows] = min(seconds["float32"], seconds["bfloat16"]) / seconds[str(bits)]
        worst = [min((by_rows[rows], bits) for bits, by_rows in speedups[shape].items()) for rows in ROWS]
        print(f"  {shape[0]} x {shape[1]}:", "  ".join(f"{ratio:.2f} ({bits}b)" for ratio, bits in worst))
        print("    at 4 bits:", "  ".join(f"{ratio:.2f}" for ratio in speedups[shape][4].values()), flush=True)
    return speedups


def draw(speedups: Speedups, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, (shape, by_bits) in zip(figure.subplots(1, len(SHAPES), sharey=True), speedups.items(), strict=True):
        for bits, by_rows in by_bits.items():
            axes.plot([*by_rows], [*by_rows.values()], label=f"{bits} bits", linewidth=2.5 if bits == 4 else 1)
        axes.axhline(1, color="black", linestyle=":")
        axes.set(xscale="log", xlabel="rows", title=f"{shape[0]} x {shape[1]}")
    figure.axes[0].set(ylabel="speed over torch's faster float", ylim=(0, None))
    figure.axes[0].legend(fontsize="small", ncols=2)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--int8-activations", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    print(f"{native.active_instruction_set()} kernels, {torch.get_num_threads()} threads")
    with torch.no_grad():
        one_row(args.rounds, args.int8_activations)
        speedups = against_float(args.rounds, args.int8_activations)
    if args.plot:
        draw(speedups, args.plot)


if __name__ == "__main__":
    main()
