"""What a size costs in quality, estimated from a model's structure. `docs/planning.md` says how near it comes."""

from torch import nn

from hf_lowbit.config import LowBitConfig
from hf_lowbit.methods.targets import Assignment
from hf_lowbit.planning.recipe.sensitivity import expected_sensitivity, is_language_model

NATS_PER_ERROR = 14.0
"""KL divergence for each unit of relative squared error in all of a model's blocks."""
CALIBRATED, PORTABLE = 0.65, 3.0
"""Factors on it, from SmolLM2 at 4 bits."""


def expected_kl_divergence(model: nn.Module, config: LowBitConfig, assignment: Assignment) -> float | None:
    """From the float model, for one that is yet to be packed. `None` for a kind of model that was not measured."""
    if not is_language_model(model):
        return None
    # A vision tower has no part in the error on text.
    targets = {name: target for name, target in assignment.targets.items() if not target.is_tower}
    sensitivity = expected_sensitivity(model, Assignment(targets, {}))
    blocks = sum(sensitivity[name] for name, target in targets.items() if not target.is_embedding) or 1.0
    error = sum(sensitivity[name] * target.scheme.expected_error for name, target in targets.items()) / blocks
    factor = (1.0 if config.calibration is None else CALIBRATED) * (PORTABLE if config.portable else 1.0)
    return float(f"{NATS_PER_ERROR * factor * error:.2g}")
