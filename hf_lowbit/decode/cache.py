"""Grows a `DynamicCache` layer in place. Left to itself, it copies all its keys and values for every token."""

import weakref
from typing import Any

import torch

SPARE_TOKENS = 128


class KVBuffer:
    """Keys and values `[batch, heads, capacity, size]`, of which a cache layer holds views of the filled part."""

    def __init__(self, shape: tuple[int, int, int, int], dtype: torch.dtype) -> None:
        # Generation under inference mode may be continued outside it.
        with torch.inference_mode(False):
            self.keys, self.values = (torch.empty(shape, dtype=dtype, device="cpu") for _ in range(2))
        # Saving a view saves all its memory, which must not show what the process had there before.
        for tensor in (self.keys, self.values):
            tensor[:, :, -SPARE_TOKENS:] = 0
        self.shape, self.dtype = shape, dtype
        self.views: tuple[Any, Any] = (None, None)

    def show(self, layer: Any, length: int) -> None:
        """Gives the cache layer the first `length` tokens."""
        self.views = layer.keys, layer.values = self.keys.narrow(2, 0, length), self.values.narrow(2, 0, length)
        layer.device, layer.is_initialized = self.keys.device, True


_buffers: "weakref.WeakKeyDictionary[Any, KVBuffer]" = weakref.WeakKeyDictionary()


def buffer_for(layer: Any, shape: tuple[int, int, int, int], added: int, dtype: torch.dtype) -> KVBuffer | None:
    """Memory that starts with the layer's tokens and can take `added` more; `None` if the layer's are not of `shape`.

    Only the layer that a buffer was made for appends to it, and only while it holds the last views that it was given.
    So a cache that was cropped, reordered or copied moves out, and a tensor that someone kept never changes.
    """
    batch, heads, past, size = shape
    buffer = _buffers.get(layer)
    if (
        buffer is not None
        and buffer.views[0] is layer.keys
        and buffer.views[1] is layer.values
        and buffer.dtype == dtype
    ):
        buffer_batch, buffer_heads, capacity, buffer_size = buffer.shape
        if (buffer_batch, buffer_heads, buffer_size) == (batch, heads, size) and past + added <= capacity:
            return buffer
    if past and not all(t.shape == shape and t.dtype == dtype and t.is_cpu for t in (layer.keys, layer.values)):
        return None
    buffer = _buffers[layer] = KVBuffer((batch, heads, past + added + SPARE_TOKENS, size), dtype)
    if past:
        buffer.keys[:, :, :past], buffer.values[:, :, :past] = layer.keys, layer.values
    return buffer
