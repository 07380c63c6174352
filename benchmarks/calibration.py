"""Time and memory of self-calibration, beside its plan and one float32 pass of writing and reading as many tokens.

python benchmarks/calibration.py HuggingFaceTB/SmolLM2-360M-Instruct

Times are processor seconds, summed over threads. Other work on the machine matters least at `OMP_NUM_THREADS=1`.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, plan, summary
from hf_lowbit.methods.calibration.batches import token_batches
from hf_lowbit.methods.calibration.sampling import sample_sequences
from hf_lowbit.planning.calibration_cost import SEQUENCES
from hf_lowbit.planning.timing import USEFUL_CORES
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli.bench.memory import PeakMemory


@torch.no_grad()
def float_pass_seconds(name: str) -> float:
    """All sequences are written side by side, which is the float model's fastest way. Loading is not counted."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    start = time.process_time()
    for batch in token_batches(model, sample_sequences(model, SEQUENCES)):
        batch.run(model)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--max-size")
    parser.add_argument("--no-float", action="store_true", help="skip the float32 pass")
    parser.add_argument("--save", metavar="FOLDER", help="keep the model, for benchmarks/quality.py")
    args = parser.parse_args()

    config = LowBitConfig(args.bits, max_size=args.max_size, calibration="self")
    planned = plan(args.model, config)
    planned_seconds = planned.requested.estimated_quantize_seconds * min(planned.hardware.cores, USEFUL_CORES)
    with PeakMemory() as memory:
        start = time.process_time()
        model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=config)
        seconds = time.process_time() - start
    print(f"packed model     {format_size(summary(model).bytes)}")
    print(f"peak memory      {format_size(memory.bytes)} (planned: {format_size(planned.peak_load_bytes)})")
    print(f"load, calibrate  {seconds:.1f} s (planned: {planned_seconds:.0f} s)", flush=True)
    if args.save:
        model.save_pretrained(args.save)
    del model
    if not args.no_float:
        baseline = float_pass_seconds(args.model)
        print(f"float32 pass     {baseline:.1f} s; calibration takes {seconds / baseline:.2f} times that")


if __name__ == "__main__":
    main()
