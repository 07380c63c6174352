"""Calibration inside `from_pretrained` and `quantize`."""

from typing import Any

from torch import nn

from hf_lowbit.planning.config import LowBitConfig
from hf_lowbit.planning.layers import Assignment


def calibrate_loaded(model: Any, quantizer: Any) -> None:
    """Improves a model just packed without data, reading its float weights again from `quantizer.source_files`."""
    if quantizer.quantization_config.calibration is not None:
        raise NotImplementedError("calibration")


def calibrate_in_memory(model: nn.Module, config: LowBitConfig, assignment: Assignment) -> dict[str, str]:
    """Packs the targets of a float model with calibration, and returns remarks on single weights."""
    raise NotImplementedError("calibration")
