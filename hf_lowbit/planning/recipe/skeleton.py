"""A model on the meta device, from its config alone."""

import copy
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.config import QUANT_METHOD, LowBitConfig
from hf_lowbit.formats.scheme import MAX_FEATURES
from hf_lowbit.planning.recipe.architectures import model_class
from hf_lowbit.planning.recipe.families import checked_name

LIMITS = (
    (re.compile(r"(^|_)(layers?|depths?|blocks)$|^num_layers"), 1024),
    (re.compile(r"^attention_types$|^num_(stages|codebooks|quantizers)$|_repeats$"), 1024),
    (re.compile(r"(^|_)experts$"), 16_384),
    (re.compile(r"^num_labels$"), 1 << 20),
    (re.compile(r"(hidden|intermediate|vocab)_size$|_dim$|_heads?$|^(n_embd|d_model|d_ff)$"), MAX_FEATURES),
)
"""The most that a config's field may be, by its name. Building a model takes time in proportion to some of them."""


def check_limits(fields: Mapping[str, Any], prefix: str = "") -> None:
    for key, value in fields.items():
        if isinstance(value, Mapping) and key not in ("label2id", "quantization_config"):
            check_limits(value, f"{prefix}{key}.")
        most = next((most for pattern, most in LIMITS if pattern.search(str(key))), None)
        for number in compat.tree_leaves(value) if most is not None and not isinstance(value, Mapping) else ():
            if most is not None and isinstance(number, int | float) and number > most:
                raise ValueError(f"the model's config has {prefix}{key} = {number:,}, above the limit of {most:,}")


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__


def read_config(source: Any, trust_remote_code: bool = False, **hub_options: Any) -> Any:
    """A config of our own from a Hub id, a folder, a `config.json`, its fields, a config or a model."""
    if isinstance(source, nn.Module):
        if not isinstance(getattr(source, "config", None), PreTrainedConfig):
            raise ValueError(f"{type(source).__name__} is not a Transformers model, so it has no config to plan from")
        config: Any = copy.deepcopy(source.config)
        config.architectures = [type(source).__name__, *(config.architectures or ())]
        return config
    if isinstance(source, PreTrainedConfig):
        check_limits(source.to_dict())
        return copy.deepcopy(source)
    if isinstance(source, Mapping):
        check_limits(source)
        if str(source.get("model_type")) not in CONFIG_MAPPING:
            raise ValueError(f"Transformers has no model_type {source.get('model_type')!r}")
        return AutoConfig.for_model(**copy.deepcopy(dict(source)))
    name = checked_name(source)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, hub_options.get("subfolder", ""), "config.json")):
        if os.path.isfile(os.path.join(name, "adapter_config.json")):
            raise ValueError(f"{name} is an adapter; merge it first, with a plain `hf-lowbit quantize {name} OUT`")
        raise ValueError(f"the folder {name} has no config.json")
    if not os.path.exists(name) and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        raise ValueError(f"there is no folder or file {name}")
    try:
        # The fields come first, since a config's own constructor makes lists as long as its layers.
        fields, _ = PreTrainedConfig.get_config_dict(name, **hub_options)
    except (TypeError, AttributeError, UnicodeError) as error:
        raise ValueError(f"the config of {name} is not a JSON object in UTF-8: {_first_line(error)}") from None
    check_limits(fields)
    if fields.get("auto_map") and str(fields.get("model_type")) not in CONFIG_MAPPING and not trust_remote_code:
        raise ValueError(f"{name} is defined by its own code, which runs only with --trust-remote-code")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub_options)
    except Exception as error:
        raise ValueError(f"Transformers cannot read the config of {name}: {_first_line(error)}") from error


def _stored_quantization(model_config: Any) -> Any:
    holders = (model_config, model_config.get_text_config(decoder=True))
    stored: Any = next(filter(None, (getattr(holder, "quantization_config", None) for holder in holders)), None)
    return stored.to_dict() if hasattr(stored, "to_dict") else stored


def quantization_method(model_config: Any) -> str | None:
    """What the checkpoint is quantized with already."""
    stored = _stored_quantization(model_config)
    method = stored.get("quant_method", "another method") if isinstance(stored, Mapping) else None
    return getattr(method, "value", method)


def packed_config(model_config: Any) -> LowBitConfig | None:
    is_ours = quantization_method(model_config) == QUANT_METHOD
    return LowBitConfig.from_dict(_stored_quantization(model_config)) if is_ours else None


def build(model_config: Any, dtype: torch.dtype, trust_remote_code: bool = False, architecture: Any = None) -> Any:
    """The model as `from_pretrained` has it before it reads a weight."""
    config = copy.deepcopy(model_config)
    architecture = architecture or model_class(config, trust_remote_code)
    try:
        with torch.device("meta"), compat.no_tie_weights(), compat.meta_device_safe_creation_ops():
            if issubclass(architecture, PreTrainedModel):
                return compat.model_from_config(architecture, config, dtype).eval()
            return architecture.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code).eval()
    except Exception as error:
        raise ValueError(f"Transformers cannot build a model from this config: {_first_line(error)}") from error
