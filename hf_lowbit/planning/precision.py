"""The dtype that activations and float layers get."""

from typing import Any

import torch


def automatic_dtype(model_config: Any, device_map: Any) -> torch.dtype:
    """What `compute_dtype="auto"` means for this model, loaded with this `device_map` on this machine."""
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
