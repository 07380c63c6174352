"""The trellis's products against the 4-bit grid's: one row beyond the cache, and a prompt of 256.

One row is also timed on a weight that stays in the cache. If that is no faster, arithmetic is the limit.

python benchmarks/trellis.py
"""

import argparse
import functools

import torch

from hf_lowbit.backends import native
from hf_lowbit.formats import Scheme
from hf_lowbit.methods import quantize_weight
from hf_lowbit_cli.bench.kernel_timing import in_turns, timer

CPU = torch.device("cpu")
SHAPE, COPIES = (8192, 2048), 64
KINDS = {"grid, 4 bits": ("grid", 4)} | {f"trellis, {bits} bits": ("trellis", bits) for bits in (2, 3, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds, stacks = parser.parse_args().rounds, {}
    for name, (code, bits) in KINDS.items():
        strip = quantize_weight(torch.randn(256, SHAPE[1]), Scheme.for_shape((256, SHAPE[1]), bits, code=code))
        whole = strip._replace(scheme=strip.scheme._replace(out_features=SHAPE[0]))
        stacks[name] = [whole._replace(data=strip.data.repeat(SHAPE[0] // 256, 1)) for _ in range(COPIES)]
    block = torch.ones(1 << 27)
    for instruction_set in native.instruction_sets()[:-1] or native.instruction_sets():
        native.use_instruction_set(instruction_set)
        timers = {"read": timer([block.sum], CPU)}
        for name, stack in stacks.items():
            cases = {"row": (1, stack), "cached": (1, stack[:1] * COPIES), "prompt": (256, stack[:1])}
            for case, (rows, weights) in cases.items():
                multiply = functools.partial(native.matmul, torch.randn(rows, SHAPE[1]), bias=None, int8=True)
                timers[f"{name} {case}"] = timer([functools.partial(multiply, weight) for weight in weights], CPU)
        seconds = in_turns(timers, rounds)
        bandwidth = block.nbytes / seconds["read"]
        print(f"{instruction_set}, {torch.get_num_threads()} threads; torch reads {bandwidth / 1e9:.1f} GB/s")
        for name, stack in stacks.items():
            one, many = (seconds[f"{name} {case}"] / seconds[f"grid, 4 bits {case}"] for case in ("row", "prompt"))
            share, cached = (stack[0].data.nbytes / seconds[f"{name} {case}"] / bandwidth for case in ("row", "cached"))
            print(
                f"  {name}: {one:.2f} of the grid's time for a row ({share:.0%} of that rate, and {cached:.0%} from "
                f"the cache), {many:.2f} for 256"
            )


if __name__ == "__main__":
    main()
