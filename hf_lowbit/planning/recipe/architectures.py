"""Which Transformers class a config stands for."""

from typing import Any

import transformers

from hf_lowbit import compat

AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
)


def model_class(config: Any, trust_remote_code: bool = False) -> Any:
    """The class that the checkpoint was saved from, or else the Auto class that fits its config."""
    remote = getattr(config, "auto_map", None) or {}
    if trust_remote_code:
        for name in (*AUTO_CLASSES, "AutoModel"):
            if name in remote:
                return getattr(transformers, name)
    for name in config.architectures or ():
        found = getattr(transformers, name, None) if isinstance(name, str) else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    fitting = (getattr(transformers, name) for name in AUTO_CLASSES)
    return next((auto for auto in fitting if compat.auto_class_takes(auto, config)), transformers.AutoModel)
