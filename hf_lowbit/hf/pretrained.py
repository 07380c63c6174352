"""Loads a model of any task by name, as the commands do."""

from typing import Any

from transformers import AutoConfig

from hf_lowbit.planning.architectures import model_class
from hf_lowbit.planning.config import LowBitConfig


def load_model(name: str, config: LowBitConfig | None, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """Quantizes while loading, opens a packed checkpoint, or with no config loads the model as it is."""
    revision = options.get("revision")
    model_config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
    if config is not None:
        options["quantization_config"] = config
    loader = model_class(model_config, trust_remote_code)
    return loader.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
