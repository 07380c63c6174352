"""Load any Transformers model in 2 to 8 bits. Importing this package registers the `lowbit` method."""

from hf_lowbit.checkpoint.summary import summary
from hf_lowbit.config import LowBitConfig
from hf_lowbit.engine.speculative.custom_generate import speculate
from hf_lowbit.hf.in_memory import quantize
from hf_lowbit.hf.plan import plan
from hf_lowbit.hf.pretrained import load, load_tokenizer
from hf_lowbit.hf.quantizer import LowBitQuantizer
from hf_lowbit.nn import LowBitEmbedding, LowBitLinear
from hf_lowbit.planning.machine.threads import heed_core_quota
from hf_lowbit.planning.recipe.precision import pick_precision
from hf_lowbit.planning.report import Plan

__all__ = [
    "LowBitConfig",
    "LowBitEmbedding",
    "LowBitLinear",
    "LowBitQuantizer",
    "Plan",
    "load",
    "load_tokenizer",
    "pick_precision",
    "plan",
    "quantize",
    "speculate",
    "summary",
]

heed_core_quota()
