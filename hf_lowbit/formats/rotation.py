"""The block Hadamard transform, which is its own inverse."""

import functools

import torch


@functools.cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    # A tensor first made under inference mode could not be used in a later backward pass.
    with torch.inference_mode(False):
        pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64, device="cpu")
        matrix = pair
        while len(matrix) < size:
            matrix = torch.kron(pair, matrix)
        return (matrix * size**-0.5).to(device, dtype)


def rotate(values: torch.Tensor, size: int) -> torch.Tensor:
    """Multiplies each run of `size` values of the last dimension by the orthonormal Hadamard matrix."""
    if not size:
        return values
    with torch.autocast(values.device.type, enabled=False):
        return (values.reshape(-1, size) @ _hadamard(size, values.dtype, values.device)).reshape(values.shape)
