"""What calibration keeps of a layer's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

LARGEST_ROW_POWER = 4.0
"""Relative to the median row. A few tokens are a thousand times the rest, and would be all that the sum shows."""
ROWS_AT_ONCE = 1024
PANEL = 512


class InputStatistics(NamedTuple):
    hessian: torch.Tensor
    """float32 `[in, in]`: the sum of `x x^T` over the inputs, up to a factor. Its diagonal is llama.cpp's imatrix."""
    rows: int


def gather(inputs: Sequence[torch.Tensor]) -> InputStatistics:
    """The statistics of `[rows, in]` tensors on one device."""
    parts = [part for tensor in inputs for part in tensor.split(ROWS_AT_ONCE)]
    norms = [
        torch.linalg.vector_norm(part, dim=1, dtype=torch.promote_types(part.dtype, torch.float32)) for part in parts
    ]
    every = torch.cat(norms)
    limit = torch.where(every > 0, every, torch.nan).nanmedian().nan_to_num(1.0) * LARGEST_ROW_POWER**0.5
    width = parts[0].shape[1]
    hessian = torch.zeros(width, width, dtype=torch.float32, device=every.device)
    for part, norm in zip(parts, norms, strict=True):
        # bfloat16 matmuls are twice as fast where the model uses them, and their error is far below the damping.
        dtype = torch.bfloat16 if part.dtype == torch.bfloat16 else torch.float32
        rows = (part / norm.clamp(min=limit)[:, None]).to(dtype)
        for start in range(0, width, PANEL):
            hessian[start : start + PANEL, start:] += rows[:, start : start + PANEL].T @ rows[:, start:]
    for start in range(PANEL, width, PANEL):
        hessian[start : start + PANEL, :start] = hessian[:start, start : start + PANEL].T
    return InputStatistics(hessian, int((every != 0).sum()))
