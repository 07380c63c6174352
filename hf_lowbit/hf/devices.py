"""Readies the back ends of a packed model."""

from torch import nn

from hf_lowbit.backends import choose
from hf_lowbit.nn import PackedModule
from hf_lowbit.planning.config import LowBitConfig


def prepare_backends(model: nn.Module, config: LowBitConfig) -> None:
    """Chooses each layer's back end now, so that one that cannot serve is an error here and not at the first call."""
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.run_options = config.run_options
            for name, slot in module.slots.items():
                if not (data := module.packed(name).data).is_meta:
                    choose(slot.scheme._replace(experts=0), data.device, slot.dtype, config.backend)
