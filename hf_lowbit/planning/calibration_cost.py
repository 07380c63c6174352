"""What calibration costs in memory and arithmetic. Nothing here reads a weight."""

from torch import nn
from transformers import PreTrainedConfig

from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.methods.calibration.batches import SEQUENCES, sequence_tokens
from hf_lowbit.methods.calibration.sensitivity import PROBE_TOKENS, PROBES
from hf_lowbit.methods.calibration.sequential import shares_statistics
from hf_lowbit.methods.gptq import WEIGHTS_AT_ONCE
from hf_lowbit.methods.targets import Assignment
from hf_lowbit.nn.model_config import text_field
from hf_lowbit.planning.workload import plain_kv_cache_values

# Both are fitted to `benchmarks/loading.py calibration`.
SCRATCH_BYTES = 96 << 20
"""Temporaries and the buffers of the kernels and of torch, whatever the model."""
ROUNDING_OPERATIONS = 4000
"""The time that one weight spends in small operations, as a count of matrix operations."""


def _itemsize(model: nn.Module) -> int:
    return int(getattr(getattr(getattr(model, "config", None), "dtype", None), "itemsize", 4))


def _cache_bytes(model: nn.Module) -> int:
    """Of one sequence, under plain attention."""
    config = getattr(model, "config", None)
    values = plain_kv_cache_values(config, sequence_tokens(model)) if isinstance(config, PreTrainedConfig) else 0
    return values * _itemsize(model)


def _layer_bytes(model: nn.Module, scheme: Scheme) -> int:
    """The paused passes' activations, the Hessian and the rows being rounded."""
    tokens, hidden = SEQUENCES * sequence_tokens(model), text_field(model, "hidden_size") or scheme.in_features
    rows = tokens * (text_field(model, "num_experts_per_tok") or 1) if scheme.experts else tokens
    activations = (rows * scheme.in_features + 4 * tokens * hidden) * _itemsize(model)
    hessians = 4 * scheme.padded_in**2 * (1 + shares_statistics(scheme))
    stack = 4 * scheme.parameters + scheme.nbytes if scheme.experts else scheme.nbytes
    return activations + hessians + 5 * min(scheme.out_features * scheme.padded_in, WEIGHTS_AT_ONCE) + stack


def _gptq_bytes(model: nn.Module, assignment: Assignment) -> int:
    return SCRATCH_BYTES + max((_layer_bytes(model, t.scheme) for t in assignment.targets.values()), default=0)


def _probe_bytes(model: nn.Module, assignment: Assignment) -> int:
    """A backward pass keeps about every layer's input and output, and dequantizes one matrix at a time."""
    matrices = [target.scheme._replace(experts=0) for target in assignment.targets.values()]
    kept = PROBE_TOKENS * sum(scheme.in_features + scheme.out_features for scheme in matrices)
    largest = max((scheme.parameters for scheme in matrices), default=0)
    return SCRATCH_BYTES + (kept + largest) * _itemsize(model)


def sequences_at_once(model: nn.Module, assignment: Assignment) -> int:
    """How many to write side by side: as many as keep their cache within what the layers need afterwards."""
    fitting = max(_gptq_bytes(model, assignment) // max(_cache_bytes(model), 1), 1)
    return min(SEQUENCES, 1 << fitting.bit_length() - 1)


def calibration_cost(model: nn.Module, assignment: Assignment, *, mixes_widths: bool = False) -> tuple[int, float]:
    """Bytes beyond the packed model, and time as a count of float32 matrix operations."""
    tokens, operations = SEQUENCES * sequence_tokens(model), 0.0
    for target in assignment.targets.values():
        scheme = target.scheme
        width, matrices = scheme.padded_in, max(scheme.experts, 1)
        rows = tokens * ((text_field(model, "num_experts_per_tok") or 1) if scheme.experts else 1)
        operations += rows * width * (2 * scheme.out_features + width)
        operations += matrices * width**2 * (width / 3 + scheme.out_features)
        operations += scheme.parameters * ROUNDING_OPERATIONS
        operations += mixes_widths * 4 * rows * PROBES * PROBE_TOKENS / tokens * width * scheme.out_features
    return max(_gptq_bytes(model, assignment), mixes_widths * _probe_bytes(model, assignment)), operations
