"""Calibration inside `from_pretrained` and `quantize`: pack without data first, then improve layer by layer."""

import warnings

from hf_lowbit.methods.calibration.job import Calibration
from hf_lowbit.planning.recipe.assignment import Assignment

__all__ = ["Calibration", "warn_of_two_bits"]

RUINOUS_SHARE = 0.25


def warn_of_two_bits(assignment: Assignment) -> None:
    """For a model that is not calibrated."""
    schemes = [target.scheme for target in assignment.targets.values() if not target.is_embedding]
    share = sum(s.parameters for s in schemes if s.bits == 2) / max(sum(s.parameters for s in schemes), 1)
    if share > RUINOUS_SHARE:
        warnings.warn(
            f"{share:.0%} of the weights get 2 bits without calibration, which ruins small models and harms large "
            'ones. Use 3 bits or more, or add calibration="self", best together with max_size so that the layers '
            "that need more bits get them.",
            stacklevel=2,
        )
