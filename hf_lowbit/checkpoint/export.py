"""Portable weights as the tensors and config of compressed-tensors' `pack-quantized` format.

Codes and scales are copied, never rounded. That package is not needed to write its format.
"""

import collections
import dataclasses
import math
import re
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import pad
from transformers import PreTrainedModel

from hf_lowbit import backends
from hf_lowbit.compat import WeightConverter, forget_initialized, get_model_conversion_mapping, revert_weight_conversion
from hf_lowbit.formats.scheme import BLOCK, Scheme
from hf_lowbit.formats.tiles import unpack
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.nn import PackedModule
from hf_lowbit.nn.weights import LayerWeight, find_weights
from hf_lowbit.planning.recipe.skeleton import build

FORMAT = "pack-quantized"
VLLM_FAST_WIDTHS = (4, 8)
"""Those of its Marlin and Machete kernels. It loads the others too."""
MACHETE_GROUPS = (64, 128, None)
VLLM_EMBEDDING_WIDTHS = (2, 4, 8)
"""Its lookup reads no code that spans two words."""
VLLM_EMBEDDING_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""It builds many other families' embeddings in float, whatever the checkpoint says."""
VLLM_LARGEST_GROUP = 128
VLLM_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
EXPERTS_TARGET = r"re:.*\bexperts\.\d+\."
USE_FLOAT = "Use --format float for this model."


class Grid(NamedTuple):
    bits: int
    group_size: int | None
    """`None` for one scale a row."""


@dataclasses.dataclass
class ExportPlan:
    """Which weights are exported packed, and under which names."""

    linears: dict[str, Grid] = dataclasses.field(default_factory=dict)
    tables: dict[str, Grid] = dataclasses.field(default_factory=dict)
    """The output head and the embedding."""
    experts: dict[str, Grid] = dataclasses.field(default_factory=dict)
    unpacked: dict[str, str] = dataclasses.field(default_factory=dict)
    """Packed weights that the format cannot hold, with the reason."""
    stored_names: dict[str, str] = dataclasses.field(default_factory=dict)
    """Of every linear layer: a family's checkpoints may name it otherwise than its module is named."""

    @property
    def packed(self) -> dict[str, Grid]:
        return self.linears | self.experts | self.tables


def bitstream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row of uint8 codes as a dense run of bits, low bits first, in int32 words."""
    rows, columns = codes.shape
    blocks = pad(codes, (0, -columns % 32)).reshape(rows, -1, 32)
    words = torch.zeros(rows, blocks.shape[1], bits + 1, dtype=torch.int64)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        shifted = blocks[..., index].long() << shift
        words[..., word] |= shifted & 0xFFFFFFFF
        words[..., word + 1] |= shifted >> 32
    return words[..., :bits].flatten(1)[:, : -(-columns * bits // 32)].to(torch.int32).contiguous()


def _grid(scheme: Scheme) -> Grid | None:
    """A group can be split at no loss, by repeating its scale."""
    size = math.gcd(scheme.group_size, scheme.in_features, VLLM_LARGEST_GROUP)
    if scheme.groups == 1 and size != scheme.group_size:
        return Grid(scheme.bits, None)
    return Grid(scheme.bits, size) if size >= BLOCK else None


def _stored_name(model: PreTrainedModel, name: str) -> str:
    (stored,) = revert_weight_conversion(model, {name: torch.empty(0)})
    return stored


def _is_converted(converters: list[WeightConverter], name: str) -> bool:
    """Whether the family's checkpoints hold this weight split, joined or permuted."""
    return any(converter.reverse_transform().rename_source_key(name)[1] is not None for converter in converters)


def _scheme(weight: LayerWeight) -> Scheme:
    assert isinstance(weight.module, PackedModule)
    return weight.module.slots[weight.attribute].scheme


def _is_table(model: PreTrainedModel, weight: LayerWeight) -> bool:
    return isinstance(weight.module, nn.Embedding) or weight.module is model.get_output_embeddings()


def _reason_to_unpack(model: PreTrainedModel, weight: LayerWeight) -> str | None:
    if isinstance(weight.module, nn.Embedding) and model.config.model_type not in VLLM_EMBEDDING_FAMILIES:
        return "vLLM is not known to read this family's embeddings packed"
    if _is_table(model, weight) and getattr(model.config.get_text_config(), "tie_word_embeddings", False):
        return "vLLM reads no packed embedding that is also the output head"
    if isinstance(weight.module, nn.Embedding) and _scheme(weight).bits not in VLLM_EMBEDDING_WIDTHS:
        return "vLLM looks up embeddings only at 2, 4 or 8 bits"
    if weight.attribute != "weight":
        return "this family keeps its experts fused, which the format cannot describe"
    if not isinstance(weight.module, nn.Linear | nn.Embedding):
        return "the format has no transposed linear layers"
    if weight.module.tied:
        return "the format has no tied linear layers"
    return None if _grid(_scheme(weight)) else f"the format needs an input width that is a multiple of {BLOCK}"


def _expert_grid(stacks: list[LayerWeight]) -> Grid:
    # Transformers 5.27 unpacks every expert with one scheme, and loads none that is stored in float.
    grids = {_grid(_scheme(weight)) if weight.is_packed else None for weight in stacks}
    known = [grid for grid in grids if grid is not None]
    if None in grids or len({(grid.bits, grid.group_size is None) for grid in known}) > 1:
        raise ValueError(
            "compressed-tensors needs all experts packed at one width and kind of group, with input widths that are "
            f"multiples of {BLOCK}. Quantize again without skipping or overriding any expert. Or: {USE_FLOAT}"
        )
    return min(known, key=lambda grid: grid.group_size or 0)


def lay_out(model: PreTrainedModel) -> ExportPlan:
    """Takes a model whose `_weight_conversions` are its family's own."""
    mapping = get_model_conversion_mapping(model, add_legacy=False)
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    layout, stacks = ExportPlan(), []
    for name, weight in find_weights(model).items():
        if _is_converted(converters, name):
            if weight.attribute == "weight":
                raise ValueError(f"this family's checkpoints rearrange {name}, so it cannot stay packed. {USE_FLOAT}")
            if _is_stored_per_expert(model, weight):
                stacks.append(weight)
                continue
        if isinstance(weight.module, nn.Linear):
            layout.stored_names[name] = _stored_name(model, name)
        if not weight.is_packed:
            continue
        if reason := _reason_to_unpack(model, weight):
            layout.unpacked[name] = reason
        elif grid := _grid(_scheme(weight)):
            (layout.tables if _is_table(model, weight) else layout.linears)[name] = grid
    if stacks:
        layout.experts = dict.fromkeys((weight.name for weight in stacks), _expert_grid(stacks))
    if not layout.linears and not layout.experts:
        reasons = "; ".join(dict.fromkeys(layout.unpacked.values()))
        raise ValueError(f"no layer of this model can stay packed: {reasons}. {USE_FLOAT}")
    others = {*layout.linears.values(), *layout.experts.values()}
    for name in list(layout.tables):
        if len({*others, *layout.tables.values()}) > 1 and _loads_only_dequantized(model, [*layout.linears, name]):
            del layout.tables[name]
            layout.unpacked[name] = "Transformers reads it packed only if all layers have one width and group size"
    return layout


def _is_stored_per_expert(model: PreTrainedModel, weight: LayerWeight) -> bool:
    pieces = revert_weight_conversion(model, {weight.name: torch.empty(weight.tensor.shape, device="meta")})
    per_expert = all(key.endswith(".weight") and piece.ndim == 2 for key, piece in pieces.items())
    if per_expert and (weight.transposed or any(piece.shape[1] != weight.shape[-1] for piece in pieces.values())):
        raise ValueError(f"this family's checkpoints transpose {weight.name}, so it cannot stay packed. {USE_FLOAT}")
    return per_expert


def _codes_and_scales(name: str, weight: PackedWeight, grid: Grid, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    scheme = weight.scheme
    codes, scales = map(torch.stack, zip(*(unpack(m.data, m.scheme) for m in weight.matrices()), strict=True))
    if grid.group_size is not None:
        scales = scales.repeat_interleave(scheme.group_size // grid.group_size, -1)
        scales = scales[..., : scheme.in_features // grid.group_size]
    if not torch.equal(scales.to(dtype).float(), scales.float()):
        raise ValueError(f"the scales of {name} do not fit {dtype} exactly. {USE_FLOAT}")
    return codes[..., : scheme.in_features], scales.to(dtype)


def _entries(name: str, codes: torch.Tensor, scales: torch.Tensor, bits: int) -> dict[str, torch.Tensor]:
    # Our codes have the offset that the format gives signed integers, 2 ** (bits - 1).
    return {
        f"{name}_packed": bitstream(codes, bits),
        f"{name}_scale": scales.clone(memory_format=torch.contiguous_format),
        f"{name}_shape": torch.tensor(codes.shape),
    }


def take_packed_tensors(model: PreTrainedModel, layout: ExportPlan, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The exported tensors, by their names in a checkpoint. Their weights are taken out of the model."""
    weights = find_weights(model)
    tensors: dict[str, torch.Tensor] = {}
    for name, grid in layout.packed.items():
        module, attribute = weights[name].module, weights[name].attribute
        assert isinstance(module, PackedModule)
        codes, scales = _codes_and_scales(name, backends.stored(module.packed(attribute)), grid, dtype)
        if name not in layout.experts:
            tensors |= _entries(_stored_name(model, name), codes[0], scales[0], grid.bits)
        else:
            # The conversion only picks rows, so it serves for codes and scales as it does for weights.
            code_pieces, scale_pieces = (revert_weight_conversion(model, {name: part}) for part in (codes, scales))
            for key, piece in code_pieces.items():
                # Transformers 5.17 drops the axis of a lone group.
                tensors |= _entries(key, piece, scale_pieces[key].reshape(len(piece), -1), grid.bits)
    for name in layout.packed:
        setattr(weights[name].module, weights[name].attribute, None)
    return tensors


def _module_names(layout: ExportPlan, names: list[str]) -> list[str]:
    """Transformers matches the names of its modules, and vLLM those of the checkpoint."""
    both = (form for name in names for form in (name, layout.stored_names.get(name, name)))
    return list(dict.fromkeys(name.removesuffix(".weight") for name in both))


def _loads_only_dequantized(model: PreTrainedModel, packed: list[str]) -> bool:
    """Transformers initialises a model as it loads it, and some families, such as T5, then read `.weight`."""
    skeleton = build(model.config, model.dtype, architecture=type(model))
    for name in packed:
        del skeleton.get_submodule(name.removesuffix(".weight")).weight
    for module in skeleton.modules():
        forget_initialized(module)
    try:
        skeleton.initialize_weights()
    except AttributeError:
        return True
    return False


def _table_targets(model: PreTrainedModel, layout: ExportPlan, name: str) -> list[str]:
    """To vLLM the head is no `Linear` and may have a longer name, and an embedding may have no name at all."""
    if isinstance(model.get_submodule(name.removesuffix(".weight")), nn.Embedding):
        return ["Embedding"]
    return [rf"re:(.*\.)?{re.escape(module)}$" for module in _module_names(layout, [name])]


def quantization_config(model: PreTrainedModel, layout: ExportPlan) -> dict[str, Any]:
    members = collections.defaultdict(list)
    for name, grid in layout.linears.items():
        members[grid].append(name)
    groups = [(grid, _module_names(layout, names)) for grid, names in members.items()]
    if len({*members, *layout.experts.values()}) == 1:
        # Never beside named parts of a fused layer: some vLLM releases try the class before them.
        groups = [(next(iter({*members, *layout.experts.values()})), ["Linear"])]
    elif layout.experts:
        groups.append((next(iter(layout.experts.values())), [EXPERTS_TARGET]))
    groups += [(grid, _table_targets(model, layout, name)) for name, grid in layout.tables.items()]
    dequantize = _loads_only_dequantized(model, [*layout.linears, *layout.tables])
    if dequantize and len({*members, *layout.tables.values()}) > 1:
        raise ValueError(f"Transformers reads this family only at one width and group size. {USE_FLOAT}")
    # A router is no `nn.Linear` in Transformers, and is one in vLLM.
    matrices = [name for name, tensor in model.named_parameters() if name.endswith(".weight") and tensor.ndim == 2]
    routers = [name for name in matrices if "Router" in type(model.get_submodule(name.rpartition(".")[0])).__name__]
    routers += [name for name in matrices if name.endswith(".gate.weight")]
    in_float = [name for name in layout.stored_names if name not in layout.packed]
    ignored = _module_names(layout, [*in_float, *routers, *(_stored_name(model, name) for name in routers)])
    return {
        "quant_method": "compressed-tensors",
        "format": FORMAT,
        "quantization_status": "compressed",
        "ignore": ignored,
        **({"dequantize": True} if dequantize else {}),
        "config_groups": {
            f"group_{index}": {
                "targets": targets,
                "format": FORMAT,
                "input_activations": None,
                "output_activations": None,
                "weights": {
                    "type": "int",
                    "num_bits": grid.bits,
                    "symmetric": True,
                    "dynamic": False,
                    "strategy": "group" if grid.group_size else "channel",
                    "group_size": grid.group_size,
                },
            }
            for index, (grid, targets) in enumerate(groups)
        },
    }


def vllm_obstacles(layout: ExportPlan) -> list[str]:
    """What Transformers reads and vLLM does not."""
    obstacles = []
    for parts in VLLM_FUSED:
        for name in layout.stored_names:
            siblings = [re.sub(rf"\b{parts[0]}(?=\.weight$)", part, name) for part in parts]
            if len({layout.linears.get(other) for other in siblings if other in layout.stored_names}) > 1:
                obstacles.append(f"it fuses {', '.join(parts)}, which are packed differently beside {name}")
                break
    return obstacles


def vllm_notes(layout: ExportPlan, tensors: dict[str, torch.Tensor]) -> list[str]:
    """What vLLM loads, but not with every kernel."""
    notes, matmuls = [], {*layout.linears.values(), *layout.experts.values()}
    if odd := sorted({grid.bits for grid in layout.packed.values()} - {*VLLM_FAST_WIDTHS}):
        widths = ", ".join(map(str, odd))
        notes.append(f"some layers have {widths} bits; Marlin, Machete and older releases take only 4 and 8")
    if any(grid.bits in VLLM_FAST_WIDTHS and grid.group_size not in MACHETE_GROUPS for grid in matmuls):
        notes.append(
            "Machete, its fastest kernel on an H100, needs groups of 64, 128 or a whole row, so groups of 32 run on "
            "Marlin; quantize with --group-size 128 for it"
        )
    scales = (tensor for key, tensor in tensors.items() if key.endswith(".weight_scale"))
    if any(grid.bits == 4 for grid in matmuls) and any((tensor < 0).any() for tensor in scales):
        notes.append("some scales are negative, so do not set VLLM_MARLIN_INPUT_DTYPE=int8, which can corrupt output")
    return notes
