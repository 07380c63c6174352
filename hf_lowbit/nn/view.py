"""What `module.weight` is once the module is packed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hf_lowbit import backends

if TYPE_CHECKING:
    from hf_lowbit.nn.packed import PackedModule

ViewStep = Callable[[torch.Tensor], torch.Tensor]
NEED_REAL_MEMORY = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


class WeightView(torch.Tensor):
    """A tensor with the float weight's shape, dtype and values, and no memory of its own.

    Model code reads `.weight` freely, so reading has to be right: `linear` and `embedding` run on the packed
    kernels, and any other operation dequantizes for its own duration. Writing to it, or to a slice of it, turns
    the layer back into a float one first, since rounding the result again could undo the write.
    """

    module: "PackedModule"
    weight_name: str
    steps: tuple[ViewStep, ...]

    # `isinstance(view, Parameter)` holds, and Transformers does not initialise it again.
    _is_param = True
    _is_hf_initialized = True

    @staticmethod
    def __new__(
        cls: Any, module: "PackedModule", name: str, like: torch.Tensor | None = None, steps: tuple[ViewStep, ...] = ()
    ) -> "WeightView":
        slot = module.slots[name]
        view = torch.Tensor._make_wrapper_subclass(
            cls,
            slot.float_shape if like is None else like.shape,
            strides=None if like is None else like.stride(),
            dtype=slot.dtype if like is None else like.dtype,
            device=module.packed(name).data.device,
        )
        view.module, view.weight_name, view.steps = module, name, steps
        return view

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @property
    def is_packed(self) -> bool:
        return self.weight_name in getattr(self.module, "slots", ())

    def _replay(self, whole: torch.Tensor) -> torch.Tensor:
        for step in self.steps:
            whole = step(whole)
        return whole

    def read(self) -> torch.Tensor:
        return self._replay(self.module.dequantized(self.weight_name)) if self.is_packed else self._writable()

    def _writable(self) -> torch.Tensor:
        if self.is_packed:
            self.module.unpack_for_write(self.weight_name)
        return self._replay(getattr(self.module, self.weight_name).data)

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is self:
            return
        value = value.read() if isinstance(value, WeightView) else value
        self._writable()
        getattr(self.module, self.weight_name).data = value

    def __repr__(self, **kwargs: Any) -> str:
        return f"WeightView(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.read().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEED_REAL_MEMORY:
            return func(args[0].read(), *args[1:], **kwargs)
        if func in PACKED_FORMS and (result := PACKED_FORMS[func](*args, **kwargs)) is not NotImplemented:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], cls) and args[0].is_packed:
            return args[0]._derive(lambda tensor: func(tensor, *args[1:], **kwargs))
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                for target in tree_leaves(given.get(argument.name)):
                    if isinstance(target, cls):
                        target._writable()
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)

    def _derive(self, step: Callable[[torch.Tensor], Any]) -> Any:
        """The result of a view operation, still lazy, so that a later write through it reaches the layer."""
        slot = self.module.slots[self.weight_name]
        like = step(self._replay(torch.empty(slot.float_shape, dtype=slot.dtype, device="meta")))
        if isinstance(like, torch.Tensor):
            return WeightView(self.module, self.weight_name, like, (*self.steps, step))
        return [self._derive(_part(step, index)) for index in range(len(like))]


def _part(step: Callable[[torch.Tensor], Any], index: int) -> ViewStep:
    return lambda tensor: step(tensor)[index]


def _is_whole_matrix(weight: Any) -> bool:
    if not (isinstance(weight, WeightView) and weight.is_packed and not weight.steps):
        return False
    slot = weight.module.slots[weight.weight_name]
    return not slot.transposed and not slot.scheme.experts


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    if not _is_whole_matrix(weight) or isinstance(input, WeightView):
        return NotImplemented
    return backends.matmul(input, weight.module.packed(weight.weight_name), bias, weight.module.run_options)


def _embedding(
    input: torch.Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Any:
    if not _is_whole_matrix(weight) or max_norm is not None:
        return NotImplemented
    return backends.lookup(input, weight.module.packed(weight.weight_name), weight.dtype, weight.module.run_options)


def _equal(first: Any, second: Any) -> Any:
    if not (_is_whole_matrix(first) and _is_whole_matrix(second)):
        return NotImplemented
    one, other = (view.module.packed(view.weight_name) for view in (first, second))
    same = one.scheme == other.scheme and all(
        a is b or torch.equal(a, b.to(a.device)) for a, b in zip(one[1:], other[1:], strict=True)
    )
    return same or NotImplemented


PACKED_FORMS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.embedding: _embedding,
    torch.equal: _equal,
}
