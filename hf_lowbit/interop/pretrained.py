"""Loads a model of any task by name, as the commands do."""

from typing import Any

from hf_lowbit.config import LowBitConfig
from hf_lowbit.machine.hardware import gpu_count
from hf_lowbit.recipe.architectures import model_class
from hf_lowbit.recipe.skeleton import read_config

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def load_model(name: str, config: LowBitConfig | None, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """Quantizes while loading, opens a packed checkpoint, or with no config loads the model as it is.

    Without a `device_map` it goes to the GPUs if there are any, so send inputs to `model.device`.
    """
    model_config = read_config(name, trust_remote_code, **{key: options[key] for key in HUB_OPTIONS if key in options})
    if config is not None:
        options["quantization_config"] = config
    if "device_map" not in options and gpu_count() and (config is None or config.backend != "cpu"):
        options["device_map"] = "auto"
    loader = model_class(model_config, trust_remote_code)
    return loader.from_pretrained(name, trust_remote_code=trust_remote_code, **options)
