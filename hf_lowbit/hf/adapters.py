"""Merges a saved LoRA adapter into weights one at a time."""

import collections
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.methods.calibration.source import FloatWeights
from hf_lowbit.methods.packing import weight_named
from hf_lowbit.nn import is_conv1d
from hf_lowbit.nn.weights import find_weights
from hf_lowbit.planning.recipe.assignment import name_in_model
from hf_lowbit.text.files import read_text

ADAPTER_CONFIG = "adapter_config.json"
UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "use_dora", "lora_bias", "bias"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out"),
}
"""Any other setting that is turned on may change what the adapter's tensors mean."""
STARTS_FROM_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""Values of `init_lora_weights`. PiSSA, OLoRA, LoftQ and others change the base's weights too."""
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.+?)\.(?:base_layer\.)?"
    r"(?:(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?|(?P<added>lora_B\.)?(?P<leaf>[^.]+))"
)
ADVICE = (
    "Quantize its base and load it over that. Unless it adds layers or tokens, or acts on some tokens only, you can "
    "also merge it with PEFT's `merge_and_unload()`, save the result, and quantize that"
)


def read_settings(folder: Path) -> dict[str, Any]:
    """The adapter's config. Raises `ValueError` for a kind that cannot be merged here."""
    try:
        settings = json.loads(read_text(folder / ADAPTER_CONFIG))
        kind, base = settings["peft_type"], settings["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / ADAPTER_CONFIG} is not a PEFT config: {error!r}") from None
    if kind != "LORA":
        raise ValueError(f"cannot merge an adapter of the kind {kind}, only LORA. {ADVICE}")
    for key, value in settings.items():
        if (value and key not in UNDERSTOOD) or (key == "init_lora_weights" and value not in STARTS_FROM_THE_BASE):
            raise ValueError(f"cannot merge a LoRA adapter with {key}={value!r:.60}. {ADVICE}")
    if not base or not isinstance(base, str):
        raise ValueError(
            f"{folder / ADAPTER_CONFIG} names no base model. Save the model that it was trained on, and set "
            "base_model_name_or_path to that folder."
        )
    return settings


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    if (older := folder / "adapter_model.bin").exists() and not (folder / "adapter_model.safetensors").exists():
        return torch.load(older, map_location="cpu", weights_only=True)
    try:
        return load_file(folder / "adapter_model.safetensors")
    except (SafetensorError, OSError) as error:
        raise ValueError(f"adapter_model.safetensors in {folder} is missing, truncated or damaged: {error}") from None


class Adapter:
    """Made for a loaded model, or for one on the meta device before anything is decided about its weights."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self.settings, self.model = read_settings(folder), model
        self.parts: dict[str, dict[str, torch.Tensor]] = collections.defaultdict(dict)
        """What changes each tensor of the model, by that tensor's name."""
        self.scales: dict[str, float] = {}
        known = model.state_dict()
        for name, weight in find_weights(model).items():
            if weight.is_packed:
                known[name] = torch.empty(weight.tensor.shape, device="meta")
        with torch.device("cpu"):
            tensors = _read_tensors(folder)
        for key, tensor in tensors.items():
            if not tensor.is_floating_point():
                continue  # packed bytes of the base that it was trained on
            found = KEY.fullmatch(key)
            target = found and name_in_model(f"{found['layer']}.{found['leaf'] or 'weight'}", model, known)
            if not found or not target:
                raise ValueError(f"the adapter holds {key}, for which {type(model).__name__} has no place. {ADVICE}")
            part = "added" if found["added"] else (found["part"] or "whole").rpartition("_")[2]
            self.parts[target][part] = tensor
            if part == "A":
                self.scales[target] = self._scale(found["layer"], rank=len(tensor))
        for name, parts in self.parts.items():
            self._check(name, parts, known[name].to("meta"))
        self.pending = set(self.parts)
        self.untied = self._untie()

    def _scale(self, layer: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return next(matching, self.settings.get("lora_alpha", 8)) / rank ** (
            0.5 if self.settings.get("use_rslora") else 1
        )

    def _check(self, name: str, parts: dict[str, torch.Tensor], placeholder: torch.Tensor) -> None:
        try:
            shape = self._merge(name, {key: part.to("meta") for key, part in parts.items()}, placeholder).shape
        except (RuntimeError, KeyError):
            shape = None
        if shape != placeholder.shape:
            shapes = ", ".join(str(list(part.shape)) for part in parts.values())
            raise ValueError(
                f"the adapter's tensors for {name} ({shapes}) do not fit its base's {list(placeholder.shape)}. "
                f"If it was trained on a resized model: {ADVICE}"
            )
        if not all(part.isfinite().all() for part in parts.values()):
            raise ValueError(f"the adapter holds NaN or infinite values for {name}")

    def _untie(self) -> dict[str, str]:
        """PEFT trains a change to an output head apart from the embedding that it was tied to, and the reverse."""
        ties = dict(self.model.all_tied_weights_keys)
        if not self.parts.keys() & {*ties, *ties.values()}:
            return {}
        if len(ties) > 1:
            raise ValueError(f"the adapter changes a weight that is tied in several places. {ADVICE}")
        self.model.all_tied_weights_keys.clear()
        for config in (self.model.config, self.model.config.get_text_config(decoder=True)):
            config.tie_word_embeddings = False
        compat.ignore_missing_keys(self.model, map(re.escape, ties))
        self.pending |= ties.keys()
        return ties

    def _merge(self, name: str, parts: dict[str, torch.Tensor], base: torch.Tensor) -> torch.Tensor:
        parts = {key: part.to(base.device, torch.float32) for key, part in parts.items()}
        merged = parts.get("whole", base).float()
        if "added" in parts:
            merged = merged + self.scales[name.removesuffix("bias") + "weight"] * parts["added"]
        if parts.keys() & {"A", "B", "vector"}:
            module = weight_named(self.model, name).module
            flipped = isinstance(module, nn.Embedding) or is_conv1d(getattr(module, "float_class", type(module)))
            merged = torch.addmm(merged.T if flipped else merged, parts["B"], parts["A"], alpha=self.scales[name])
            if "vector" in parts:  # DoRA
                merged *= (parts["vector"] / merged.norm(dim=1))[:, None]
            merged = merged.T if flipped else merged
        return merged

    def merged(self, name: str, base: torch.Tensor) -> torch.Tensor:
        """In float32 if the adapter changes it, since 16 bits can be too few to hold a small change."""
        self.pending.discard(name)
        return self._merge(name, self.parts[name], base) if name in self.parts else base

    def over(self, source: FloatWeights) -> FloatWeights:
        """The merged weights, given those of the base's files."""

        def read(names: Sequence[str]) -> torch.Tensor | None:
            name = names[0]
            base = source([*names, self.untied.get(name, name)])
            return None if base is None else self.merged(name, base)

        return read

    def finish(self, source: FloatWeights) -> list[str]:
        """Merges into the tensors that were loaded in float, and returns their names."""
        names = sorted(self.pending)
        for name in names:
            tensor = self.model.get_parameter_or_buffer(name)
            if tensor.is_meta or (values := source((name,))) is None:
                raise ValueError(f"cannot merge into {name}: it is offloaded, or cannot be read again. {ADVICE}")
            tensor.detach().copy_(values)
        return names
