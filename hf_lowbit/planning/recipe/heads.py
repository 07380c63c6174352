"""The one tie that a config misstates: from version 1.1 on, T5 and its kin have an output head of their own.

Transformers calls it tied, and learns otherwise only when it reads the weights, which is too late for a plan.
"""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_lowbit.formats.headers import read_headers

HEAD = "lm_head.weight"


def untie_own_head(model: PreTrainedModel, stored: Container[str] | None) -> None:
    """For a model on the meta device. `stored` holds the names in its checkpoint, where they are known."""
    has_own = getattr(model.config, "scale_decoder_outputs", None) is False or model.config.model_type == "mt5"
    ties = model.all_tied_weights_keys
    if has_own and HEAD in ties and (stored is None or (HEAD in stored and ties[HEAD] in stored)):
        del ties[HEAD]


def stored_names(source: Any) -> set[str] | None:
    """The names of a loaded model's distinct weights, or those in a local folder's headers; else `None`."""
    if isinstance(source, nn.Module):
        names = {f"{path}.weight" for path, _ in source.named_modules()}
        return names - set(getattr(source, "all_tied_weights_keys", ()))
    files = Path(source).glob("*.safetensors") if isinstance(source, str | os.PathLike) else ()
    try:
        return set(read_headers(map(str, files))) or None
    except ValueError:
        return None  # still downloading, perhaps
