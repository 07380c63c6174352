"""See what each width needs before any weight is downloaded: python examples/plan_first.py [MODEL]"""

import sys

from hf_lowbit import LowBitConfig, plan

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
for bits in (8, 4, 3):
    found = plan(name, LowBitConfig(bits=bits), context_length=2048)
    weights, cache = found.weight_bytes / 2**20, found.kv_cache_bytes / 2**20
    print(f"{bits} bits: {weights:.0f} MiB of weights and {cache:.0f} MiB of cache; fits this machine: {found.fits}")

print(plan(name, LowBitConfig(bits="auto"), hardware="T4"))
