"""A packed model to the tensors of a checkpoint, and a checkpoint to an empty model that can take them."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.checkpoint import notice
from hf_lowbit.compat import PrefixChange, get_model_conversion_mapping
from hf_lowbit.config import LowBitConfig
from hf_lowbit.formats.affine import OrderedAffine
from hf_lowbit.formats.descriptor import VERSION_1_FIELDS, descriptor_of, scheme_from_descriptor
from hf_lowbit.formats.headers import StoredTensor
from hf_lowbit.formats.record import Record
from hf_lowbit.formats.scheme import BLOCK, GROUP_SIZES, WHOLE_ROW, Scheme
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods.packing import install_target
from hf_lowbit.methods.targets import Target
from hf_lowbit.nn import stored_tensors
from hf_lowbit.nn.modules import DTYPE_MARKER
from hf_lowbit.nn.slots import DATA_SUFFIX, TENSOR_SUFFIXES
from hf_lowbit.nn.view import WeightView
from hf_lowbit.nn.weights import LayerWeight, find_weights, tie_groups
from hf_lowbit.planning.recipe.assignment import assign_recorded, name_in_model
from hf_lowbit.planning.recipe.default_mix import is_mixed

SAFETENSORS_DTYPES = {torch.int8: "I8", torch.int16: "I16", torch.int32: "I32"}
DESCRIPTOR_FORMS = [("I32", (len(VERSION_1_FIELDS) + added,)) for added in (0, 1)]


def stored_schemes(model: PreTrainedModel, weights: dict[str, LayerWeight] | None = None) -> dict[str, Scheme]:
    """The packed weights that a checkpoint holds. Loading remakes only declared ties, so other sharers get a copy."""
    weights = weights or find_weights(model)
    # The list of ties is as old as the model, and a config may have been changed since.
    configs = (part.config for part in model.modules() if isinstance(part, PreTrainedModel))
    remade = model.all_tied_weights_keys if any(getattr(one, "tie_word_embeddings", False) for one in configs) else ()
    return {
        name: weights[name].packed.scheme
        for first, *others in tie_groups(model, weights, declared=False)
        for name in (first, *(other for other in others if other not in remade))
        if name in weights and weights[name].is_packed
    }


def recorded(
    model: PreTrainedModel, config: LowBitConfig, weights: dict[str, LayerWeight], tensor_count: int = 0
) -> LowBitConfig:
    """The config with a record of the model as it is now."""
    schemes = stored_schemes(model, weights)
    changes: dict[str, Any] = {"portable": all(scheme.portable for scheme in schemes.values())} if schemes else {}
    # A plain width's mix has no group size to speak of, and its config goes on asking for a mix when it is edited.
    for field in () if is_mixed(model, config) else ("bits", "group_size"):
        if schemes and (getattr(config, field) == "auto" or (field == "bits" and config.max_size is not None)):
            counts = collections.Counter(getattr(scheme, field) for scheme in schemes.values())
            changes[field] = counts.most_common(1)[0][0]
    if changes.get("group_size", BLOCK) not in GROUP_SIZES:
        changes["group_size"] = WHOLE_ROW
    config = config.replace(**changes)
    rows = Record.rows(schemes, config.bits, config.group_size)
    config.record = dataclasses.replace(config.record or Record([]), packed=rows, tensor_count=tensor_count)
    return config


def tensors_to_save(model: PreTrainedModel, weights: dict[str, LayerWeight]) -> dict[str, torch.Tensor]:
    """The state dict with each tied weight once, and a descriptor under each packed weight's own name.

    No layer has a descriptor's shape, so Transformers without this plugin refuses the checkpoint. Were the name
    simply absent, it would load random weights.
    """
    tensors, schemes = model.state_dict(), stored_schemes(model, weights)
    tensors.pop(DTYPE_MARKER, None)
    seen = set()
    for name, weight in weights.items():
        if not weight.is_packed:
            continue
        packed = weight.packed
        if packed.data.dtype != torch.int8:
            packed.check()
        keys = stored_tensors(name, packed)
        if name not in schemes:
            for key in keys:
                del tensors[key]
            continue
        tensors[name] = torch.tensor(descriptor_of(packed.scheme), dtype=torch.int32, device="cpu")
        if id(packed.data) in seen:
            tensors |= {key: tensors[key].clone() for key in keys}
        seen.add(id(packed.data))
    return {key: tensor.read() if isinstance(tensor, WeightView) else tensor for key, tensor in tensors.items()}


def stored_count(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> int:
    """The fewest of these that Transformers will write: it drops some by name, and all but one of those tied."""
    declared = {*model.all_tied_weights_keys, *compat.keys_ignored_on_save(model)}
    repeated = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    is_float = {key for key, tensor in tensors.items() if tensor.is_floating_point()}
    return len(tensors.keys() - ((declared | repeated) & is_float))


def _read(tensors: list[StoredTensor]) -> Iterator[tuple[StoredTensor, torch.Tensor]]:
    """Opening a file parses its whole header, so each is opened once."""
    for file in {tensor.file for tensor in tensors}:
        with safe_open(file, "pt") as opened, torch.device("cpu"):
            values = [(tensor, opened.get_tensor(tensor.key)) for tensor in tensors if tensor.file == file]
        yield from values


def _read_descriptors(stored: dict[str, StoredTensor]) -> dict[StoredTensor, Scheme]:
    """Of every tensor that has a descriptor's form."""
    tensors = [tensor for tensor in stored.values() if (tensor.dtype, tensor.shape) in DESCRIPTOR_FORMS]
    return {tensor: scheme_from_descriptor(values.tolist()) for tensor, values in _read(tensors)}


def _check_target(
    target: Target, stored: dict[str, StoredTensor], described: dict[StoredTensor, Scheme], where: str
) -> None:
    name = target.names[0]
    placeholders = stored_tensors(name, PackedWeight.empty(target.scheme, "meta"))
    expected: dict[str, tuple[str, tuple[int, ...]]] = {name: ("I32", (len(descriptor_of(target.scheme)),))}
    expected |= {key: (SAFETENSORS_DTYPES[tensor.dtype], tuple(tensor.shape)) for key, tensor in placeholders.items()}
    for key, (dtype, shape) in expected.items():
        if key not in stored:
            raise ValueError(f"the checkpoint {where} lacks the tensor {key}")
        tensor = stored[key]
        if key == name and tensor.dtype in ("F32", "F16", "BF16") and name + DATA_SUFFIX not in stored:
            raise ValueError(
                f"{tensor.key} in {tensor.file} disagrees with the config, which is a packed model's: it is a float "
                "weight. Remove `quantization_config` from that config, and pass a new `LowBitConfig` to pack it."
            )
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise ValueError(
                f"{tensor.key} in {tensor.file} disagrees with config.json: it is {tensor.dtype} "
                f"{list(tensor.shape)}, where {dtype} {list(shape)} is expected"
            )
        if key == name and described[tensor] != target.scheme:
            raise ValueError(
                f"{tensor.key} in {tensor.file} disagrees with config.json: it is packed as {described[tensor]}, "
                f"and the config gives {target.scheme}"
            )


def _check_column_orders(tensors: list[StoredTensor]) -> None:
    """Kernels read their inputs at these positions unchecked."""
    for tensor, order in _read(tensors):
        if not (order.sort().values == torch.arange(order.shape[-1], device="cpu")).all():
            raise ValueError(f"{tensor.key} in {tensor.file} is damaged: it is not a permutation of the columns")


def _is_same_architecture(model: PreTrainedModel) -> bool:
    return type(model).__name__ in (model.config.architectures or ())


def prefix_changes(model: PreTrainedModel) -> list[Any]:
    """The renamings by which this class reads another's checkpoint, such as the text model of a vision-language one."""
    conversions = [] if _is_same_architecture(model) else get_model_conversion_mapping(model, add_legacy=False)
    return [conversion for conversion in conversions if isinstance(conversion, PrefixChange)]


def _renamed(
    model: PreTrainedModel, config: LowBitConfig, headers: dict[str, StoredTensor]
) -> tuple[LowBitConfig, Any]:
    renamings = prefix_changes(model)
    if not renamings or config.record is None:
        return config, headers
    rows = [
        row | {"names": [compat.apply_renamings(name, renamings) for name in row["names"]]}
        for row in config.record.packed
    ]
    config = config.replace(record=dataclasses.replace(config.record, packed=rows))
    return config, {compat.apply_renamings(key, renamings): tensor for key, tensor in headers.items()}


def _is_part_of_the_body(model: PreTrainedModel, key: str) -> bool:
    owner = model.get_submodule(key.rpartition(".")[0])
    in_a_block = any(map(str.isdigit, key.split("."))) and owner in set(model.base_model.modules())
    return in_a_block or isinstance(owner, torch.nn.Embedding)


def prepare_to_load(model: PreTrainedModel, config: LowBitConfig, headers: dict[str, StoredTensor]) -> None:
    """Checks the files against the config, and gives the model on the meta device its packed modules."""
    same_architecture = _is_same_architecture(model)
    config, headers = _renamed(model, config, headers)
    targets = assign_recorded(model, config, same_architecture=same_architecture).targets
    if not headers:
        raise ValueError("a packed checkpoint loads only from its safetensors files, and none were found")
    assert config.record is not None
    where = str(model.config.name_or_path)
    are_portable = [not row["rotation"] and "code" not in row for row in config.record.packed]
    if are_portable and config.portable != all(are_portable):
        raise ValueError(f"config.json in {where} says portable={config.portable}, which disagrees with its layers")

    weights = find_weights(model)
    known = {*model.state_dict(), *(key + suffix for key in weights for suffix in TENSOR_SUFFIXES)}
    stored = {name: tensor for key, tensor in headers.items() if (name := name_in_model(key, model, known))}
    ties, described = model.all_tied_weights_keys, _read_descriptors(stored)
    for name, target in targets.items():
        _check_target(target, stored, described, where)
        # A layer that was untied before saving has tensors of its own.
        target = target._replace(names=(name, *(other for other in target.names[1:] if other not in stored)))
        packed = PackedWeight.empty(target.scheme, "meta")
        install_target(model, target, packed, config.run_options)
        for tied in [key for key, source in ties.items() if name in (key, source)]:
            del ties[tied]
        for other in target.names[1:]:
            ties.update(zip(stored_tensors(other, packed), stored_tensors(name, packed), strict=True))
    ordered = [name for name, target in targets.items() if target.scheme.code == OrderedAffine.name]
    _check_column_orders([stored[name + OrderedAffine.columns.suffix] for name in ordered])

    expected = model.state_dict().keys()
    for key, tensor in headers.items():
        found = name_in_model(key, model, known)
        if found is None and same_architecture:
            raise ValueError(f"{key} in {tensor.file} disagrees with config.json, which describes no such tensor")
        if found is not None and found not in expected and found not in targets:
            raise ValueError(f"{key} in {tensor.file} disagrees with config.json, which does not list it as packed")
    supplied = {*stored, *(source for key, source in ties.items() if key in stored)}
    supplied |= {*ties, *compat.keys_ignored_on_save(model)}
    absent = [key for key in expected if key not in supplied]
    # Under another head, absent tensors are that head's, unless the files hold fewer than were saved.
    if not same_architecture and len(headers) >= config.record.tensor_count:
        absent = [key for key in absent if _is_part_of_the_body(model, key)]
    if absent:
        hint = "" if same_architecture else f", or was saved from a class that {type(model).__name__} cannot read"
        raise ValueError(f"the checkpoint {where} lacks the tensor {', '.join(absent[:5])}{hint}")
    descriptors = {f"^{re.escape(key)}$" for name in targets for key in (name, stored[name].key)}
    compat.ignore_unexpected_keys(model, {*descriptors, re.escape(notice.TEXT)})


def restore_ties(model: PreTrainedModel) -> None:
    """After loading, lists tied weights under their float names again, as the rest of Transformers expects."""
    ties = model.all_tied_weights_keys
    for target, source in list(ties.items()):
        if target.endswith(TENSOR_SUFFIXES):
            del ties[target]
            if target.endswith(DATA_SUFFIX):
                ties[target.removesuffix(DATA_SUFFIX)] = source.removesuffix(DATA_SUFFIX)
