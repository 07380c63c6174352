"""Decides which weights are packed and how, from a model's structure alone."""

import contextlib
import dataclasses
import fnmatch
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_lowbit import backends, compat
from hf_lowbit.backends import native
from hf_lowbit.config import LowBitConfig
from hf_lowbit.formats.record import scheme_from_settings
from hf_lowbit.formats.scheme import CODES, DEFAULT_CODE, WIDTHS, Code, Scheme, codebooks
from hf_lowbit.methods.targets import Assignment, Target
from hf_lowbit.nn.modules import adapter_modules
from hf_lowbit.nn.weights import LayerWeight, find_weights, tie_groups
from hf_lowbit.text.spelling import nearest_name

ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
TOWER_BITS = 6
"""The least for the vision tower and connector of a model that writes text. Measured: more gains nothing."""


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern covers whole dotted segments of the name: `mlp.gate` does not match `mlp.gate_proj`."""
    return fnmatch.fnmatchcase(f"..{name}.", f"*.{pattern.strip('.')}.*")


def _obstacle(code: Code, backend: str) -> str | None:
    if code.search_needs_core and (error := native.load_error()):
        return f"its search is in the CPU core, which cannot be loaded: {error}"
    return None if backend in ("auto", *code.backends) else f"{backends.named(backend).title} cannot run it"


def codes_for(config: LowBitConfig, bits: int) -> list[str]:
    """The codes that a size budget may choose from at this width. Without a budget, a layer gets the first."""
    if config.portable:
        return ["symmetric"]
    if config.codebook == "auto":
        others = (CODES[name] for name in codebooks() if name != DEFAULT_CODE)
        return [DEFAULT_CODE, *(c.name for c in others if bits in c.widths and not _obstacle(c, config.backend))]
    if config.codebook == DEFAULT_CODE or bits not in CODES[config.codebook].widths:
        return [DEFAULT_CODE]
    if obstacle := _obstacle(CODES[config.codebook], config.backend):
        raise ValueError(f"codebook={config.codebook!r} cannot be used, since {obstacle}")
    return [config.codebook]


def _modules_named_by(model: nn.Module, getter: str) -> set[nn.Module]:
    found: set[Any] = set()
    for module in model.modules():
        try:
            layers = getattr(module, getter)()
        except (AttributeError, NotImplementedError, TypeError):
            continue
        found.update(layers if isinstance(layers, nn.ModuleList | list) else [layers])
    return {layer for layer in found if isinstance(layer, nn.Module)}


class _Roles:
    """What each weight does in its model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.is_transformers_model = hasattr(model, "get_input_embeddings")
        self.heads = _modules_named_by(model, "get_output_embeddings")
        self.token_tables = _modules_named_by(model, "get_input_embeddings")
        base = getattr(model, "base_model", model)
        generates = hasattr(model, "can_generate") and model.can_generate()
        self.body = set((model if generates else base).modules())
        self.adapters = adapter_modules(model)
        sees = generates and getattr(model.config, "vision_config", None) is not None
        is_decoder_only = sees and not model.config.is_encoder_decoder
        self.language_model = set((model.get_decoder() if is_decoder_only else model).modules())

    def is_embedding(self, weight: LayerWeight) -> bool:
        if isinstance(weight.module, nn.Embedding):
            return weight.module in self.token_tables or not self.is_transformers_model
        return weight.module in self.heads

    def reason_for_float(self, weight: LayerWeight) -> str | None:
        module, segments = weight.module, weight.name.split(".")[:-1]
        if module in self.adapters:
            return "part of an adapter"
        if not weight.tensor.is_floating_point():
            return "not a float weight"
        if any(matches(weight.name, name) for name in compat.float32_modules(self.model)):
            return "the model requires float32 here"
        if isinstance(module, nn.Embedding) and module.max_norm is not None:
            return "max_norm rewrites it at every call"
        if self.is_embedding(weight):
            return None
        if isinstance(module, nn.Embedding):
            return "not a token embedding"
        if module not in self.body:
            return "a task head, which is small and often trained"
        for depth, segment in enumerate(segments):
            if segment in ROUTER_NAMES:
                siblings = self.model.get_submodule(".".join(segments[:depth])).named_children()
                if any("expert" in name or "Expert" in type(sibling).__name__ for name, sibling in siblings):
                    return "a router, where a small error changes the choice of experts"
        return None


def _warn_of_unused(field: str, patterns: Iterable[str], model: nn.Module, weights: Iterable[str]) -> None:
    names = [*weights, *(name for name, _ in model.named_parameters(remove_duplicate=False))]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            depth = len(pattern.strip("*.").split("."))
            parts = [name.split(".") for name in names]
            runs = {".".join(part[start : start + depth]) for part in parts for start in range(len(part))}
            hint = nearest_name(pattern.strip("*."), sorted(runs))
            warnings.warn(f"{field}: {pattern!r} matches no layer{hint}", stacklevel=2)


def assign(model: nn.Module, config: LowBitConfig, bits: int, *, loaded: bool = False, warn: bool = True) -> Assignment:
    """What the config does to the model's float weights at a width of `bits`. The model may be on the meta device."""
    weights, roles = find_weights(model), _Roles(model)
    skipped, overrides = config.modules_to_not_convert or [], config.overrides or {}
    if warn:
        _warn_of_unused("modules_to_not_convert", skipped, model, weights)
        _warn_of_unused("overrides", overrides, model, weights)
    assignment = Assignment({}, {})
    for names in tie_groups(model, weights, declared=not loaded):
        members = [weights[name] for name in names if name in weights]
        if members[0].is_packed:
            continue
        is_embedding = any(map(roles.is_embedding, members))
        least_bits = min(WIDTHS) if is_embedding or members[0].module in roles.language_model else TOWER_BITS
        settings: dict[str, Any] = {"bits": config.embedding_width(bits) if is_embedding else max(bits, least_bits)}
        if any(matches(name, pattern) for name in names for pattern in skipped):
            reason: str | None = "in modules_to_not_convert"
        elif settings["bits"] is None:
            reason = "embedding_bits is None"
        elif len(members) < len(names) or len({(m.attribute, m.transposed, m.shape) for m in members}) > 1:
            reason = "tied to a parameter that cannot be packed"
        else:
            reasons = [roles.reason_for_float(member) for member in members]
            reason = None if is_embedding and None in reasons else next(filter(None, reasons), None)
        if reason:
            assignment.kept_in_float[members[0].name] = reason
            continue
        chosen: dict[str, Any] = {}
        for pattern, override in overrides.items():
            if any(matches(name, pattern) for name in names):
                chosen |= override
        settings |= {"group_size": config.group_size} | chosen
        pinned = "bits" in chosen or (is_embedding and config.embedding_bits != "auto")
        scheme = Scheme.for_shape(members[0].shape, **settings, code=codes_for(config, settings["bits"])[0])
        assignment.targets[names[0]] = Target(scheme, tuple(names), is_embedding, pinned, least_bits)
    codes = {target.scheme.code for target in assignment.targets.values()}
    if warn and config.codebook not in ("auto", DEFAULT_CODE) and config.max_size is None and codes == {DEFAULT_CODE}:
        reason = f"it is for {CODES[config.codebook].width_range} bits, which no layer has"
        warnings.warn(f"codebook={config.codebook!r} has no effect: {reason}", stacklevel=2)
    return assignment


def assign_recorded(model: nn.Module, config: LowBitConfig, *, same_architecture: bool) -> Assignment:
    """What a packed checkpoint's config says of a model that is not loaded yet.

    Under another head than it was saved with, a model may lack some listed weights, or name them with or
    without the base model's prefix.
    """
    if config.record is None:
        raise ValueError("the checkpoint's config.json names the lowbit method but has no format_version")
    weights, listed = find_weights(model), {}
    for stored, settings in config.record.settings(config.bits, config.group_size).items():
        name = name_in_model(stored, model, weights)
        if name is not None:
            listed[name] = settings
        elif same_architecture:
            raise ValueError(f"the checkpoint's config.json lists {stored} as packed, but describes no such layer")
    assignment = Assignment({}, {})
    for names in tie_groups(model, weights, declared=True):
        for name in filter(listed.__contains__, names):
            try:
                scheme = scheme_from_settings(listed[name], weights[name].shape)
            except ValueError as error:
                raise ValueError(f"the checkpoint's config.json is wrong about {name}: {error}") from None
            sharers = [other for other in names if other in weights and other not in listed] if name == names[0] else []
            assignment.targets[name] = Target(scheme, (name, *sharers))
    return assignment


def repeated_schemes(model: nn.Module, config: LowBitConfig, assignment: Assignment) -> dict[str, Scheme]:
    """What the targets had in the packed model whose config this was, where that suits their shapes here."""
    targets, schemes = {name: target for target in assignment.targets.values() for name in target.names}, {}
    for stored, settings in config.repeated_layers.items():
        if (name := name_in_model(stored, model, targets)) is not None:
            with contextlib.suppress(ValueError):
                schemes[targets[name].names[0]] = scheme_from_settings(settings, targets[name].scheme.shape)
    return schemes


def with_schemes(assignment: Assignment, schemes: Mapping[str, Scheme]) -> Assignment:
    """Pins these targets to their earlier schemes. Another tool's code cannot be made anew, so its width is kept."""
    targets = dict(assignment.targets)
    for name in targets.keys() & schemes.keys():
        scheme = schemes[name]
        scheme = Scheme.for_shape(scheme.shape, scheme.bits) if scheme.rules.is_imported else scheme
        targets[name] = targets[name]._replace(scheme=scheme, pinned=True)
    return dataclasses.replace(assignment, targets=targets)


def name_in_model(stored: str, model: nn.Module, known: Any) -> str | None:
    """The name among `known` for a checkpoint's name, allowing for the base model's prefix as Transformers does."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return next((name for name in (stored, stored.removeprefix(prefix), prefix + stored) if name in known), None)
