"""Speeds up what lies between a packed model's matmuls on a CPU. All of it is set on instances, and steps aside
whenever anything could tell the difference beyond rounding."""

from torch import nn

from hf_lowbit.backends import native
from hf_lowbit.config import LowBitConfig
from hf_lowbit.engine.fused import attention, continuous_batching, fused_layer, outliers
from hf_lowbit.engine.speculative import arguments


def kv_bits(config: LowBitConfig) -> int | None:
    """Those in which fused layers keep keys and values, but for outliers; `None` for the compute dtype."""
    if config.backend not in ("auto", "cpu"):
        return None
    if isinstance(config.kv_bits, str):
        return 8 if config.run_options.int8_activations else None
    return config.kv_bits


def add_acceleration(model: nn.Module, config: LowBitConfig) -> None:
    arguments.attach(model)
    devices = {parameter.device.type for parameter in model.parameters()}
    on_cpu = "cpu" in devices or devices == {"meta"}  # a model that is wholly on disk runs there too
    if on_cpu and config.backend in ("auto", "cpu") and native.load_error() is None:
        if config.int8_activations == "auto":
            outliers.spare_uneven_layers(model)
        attention.attach(model)
        continuous_batching.attach(model)
        fused_layer.attach(model, kv_bits(config) and config.kv_bits)


def remove_acceleration(model: nn.Module) -> None:
    arguments.detach(model)
    attention.detach(model)
    continuous_batching.detach(model)
    fused_layer.detach(model)
