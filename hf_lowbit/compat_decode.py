"""The private and undocumented names that `decode/` uses. Each has a contract in `tests/test_compat_decode.py`."""

from typing import Any

from hf_lowbit.compat import _find, has

GradientCheckpointingLayer: Any = _find("transformers.modeling_layers", "GradientCheckpointingLayer")
DynamicSlidingWindowLayer: Any = _find("transformers.cache_utils", "DynamicSlidingWindowLayer")
LinearAttentionLayer: Any = _find("transformers.cache_utils", "LinearAttentionLayer")
_CAPTURING = "transformers.utils.output_capturing"
_collector = _find(_CAPTURING, "_active_collector")


def is_capturing_hook(hook: object) -> bool:
    """Whether it is one that Transformers leaves behind once it has been asked for hidden states or attentions."""
    return has(_collector) and getattr(hook, "__module__", None) == _CAPTURING


def captures_inside_layers() -> bool:
    """Whether those hooks now collect anything but hidden states, which they take from a layer as a whole."""
    return any("hidden_states" not in name for name in _collector.get() or ())
