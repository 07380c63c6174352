"""Speeds up what lies between a packed model's products on a CPU. All of it is set on instances, and steps aside
whenever anything could tell the difference beyond rounding."""

from torch import nn

from hf_lowbit import native
from hf_lowbit.config import LowBitConfig
from hf_lowbit.decode import attention, decoder


def accelerate_on_cpu(model: nn.Module, config: LowBitConfig) -> None:
    devices = {parameter.device.type for parameter in model.parameters()}
    on_cpu = "cpu" in devices or devices == {"meta"}  # a model that is wholly on disk runs there too
    if on_cpu and config.backend in ("auto", "cpu") and native.load_error() is None:
        attention.attach(model)
        decoder.attach(model)


def remove_acceleration(model: nn.Module) -> None:
    attention.detach(model)
    decoder.detach(model)
