"""What a generation's fused layers share: its proofs, and the work that one forward pass need do only once.

A layer's weights flush the processor's caches, so Python code between two layers runs four times slower than in a loop.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from hf_lowbit.engine import step
from hf_lowbit.engine.attention import with_contiguous_keys
from hf_lowbit.engine.binding import Binding, NotCopied, has_own_hooks


class Generation(NotCopied):
    """Kept on a cache that the caller brought."""

    def __init__(self) -> None:
        self.mismatches: dict[Hashable, str | None] = {}
        self._owner: weakref.ref[nn.Module] | None = None
        self._checked: dict[int, Binding] = {}
        self._converted: dict[int, tuple[Any, Any]] = {}
        """Arguments of this pass, each held so that its `id` stays its own, and the core's form of it."""

    def begin_pass(self, owner: nn.Module) -> None:
        self._owner, self._checked, self._converted = weakref.ref(owner), {}, {}

    def binding(self, layer: Any) -> Binding:
        """The pass's first layer checks those after it too, unless some hook could change one on the way."""
        if owner := self._owner and self._owner():
            self._owner = None
            stack: Any = next((one for one in owner.children() if type(one) is nn.ModuleList and layer in one), ())
            if all(type(one) is type(layer) and not has_own_hooks(one) for one in stack):
                bindings = {id(one): one.binding() for one in stack}
                self._checked = {} if any(one.obstacle for one in bindings.values()) else bindings
        binding = self._checked.pop(id(layer), None)
        return binding if binding is not None and binding.snapshot.is_alive else layer.binding()

    def visible(self, mask: Any) -> Tensor | None:
        """True where a query sees a key; `None` for a mask that says more than that."""
        if id(mask) not in self._converted:
            seen = mask if type(mask) is Tensor and mask.is_cpu and mask.ndim == 4 and mask.shape[1] == 1 else None
            if seen is not None and mask.is_floating_point():
                seen = mask == 0
                seen = seen if (seen | (mask <= torch.finfo(mask.dtype).min)).all() else None
            seen = seen if seen is None or seen.dtype == torch.bool else None
            self._converted[id(mask)] = mask, with_contiguous_keys(seen)
        return self._converted[id(mask)][1]

    def angles(self, pair: Any, batch: int, tokens: int) -> step.Angles | None:
        """`None` if the core does not take these position embeddings."""
        if id(pair) not in self._converted:
            is_taken = type(pair) is tuple and len(pair) == 2 and all(step.takes_rows(t, batch, tokens) for t in pair)
            self._converted[id(pair)] = pair, step.describe_angles(*pair) if is_taken else None
        angles = self._converted[id(pair)][1]
        return angles if angles and angles.rows in ((batch, tokens), (1, tokens)) else None
