"""What a generation's fused layers share: its proofs, and the work that one forward pass need do only once."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hf_lowbit import compat
from hf_lowbit.engine.fused import step
from hf_lowbit.engine.fused.attention import with_contiguous_keys
from hf_lowbit.engine.fused.binding import Binding, NotCopied


class Generation(NotCopied):
    """Kept on a cache that the caller brought."""

    def __init__(self) -> None:
        self.mismatches: dict[Hashable, str | None] = {}
        self.runs_whole_stack: bool | None = None
        """Whether a pass is one native call, once that is known."""
        self.checked: object = None
        """What the cheap test for changes compares with, from the last full one."""
        self.begin_pass({})

    def begin_pass(self, checked: dict[int, Binding]) -> None:
        """`checked` has, by its `id`, the binding of each layer that nothing can change before this pass reaches it."""
        self._checked, self._next_hook = checked.copy(), RemovableHandle.next_id
        self._converted: dict[int, tuple[Any, Any]] = {}
        """Arguments of this pass, each held so that its `id` stays its own, and the core's form of it."""

    def has_new_hooks(self) -> bool:
        """Whether any module has been given one since the pass began."""
        return RemovableHandle.next_id != self._next_hook

    def binding(self, layer: Any) -> Binding:
        binding = None if self.has_new_hooks() else self._checked.pop(id(layer), None)
        # Transformers adds the hooks that capture outputs only once a pass has begun.
        return binding if binding and binding.snapshot.is_alive and not compat.captures_outputs() else layer.binding()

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
