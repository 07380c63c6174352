"""One model's way to being packed and ready, for both `from_pretrained` and `quantize`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.backends.native.huge_pages import read_into_huge_pages
from hf_lowbit.checkpoint import notice, serialization
from hf_lowbit.checkpoint.publishing import lineage
from hf_lowbit.checkpoint.publishing.saving import attach_publishing, note_origin
from hf_lowbit.config import LowBitConfig
from hf_lowbit.engine import add_acceleration
from hf_lowbit.formats.headers import read_headers, refuse_quantized_source
from hf_lowbit.hf.adapters import Adapter
from hf_lowbit.hf.calibration import Calibration, warn_of_two_bits
from hf_lowbit.hf.cpu_placement import pin_to_cpu, without_mps
from hf_lowbit.hf.forking import stop_threads_before_forks
from hf_lowbit.hf.headroom import ensure_headroom
from hf_lowbit.hf.loading import QuantizeOnLoad
from hf_lowbit.hf.peft_hooks import add_state_dict_hook
from hf_lowbit.hf.placeholders import Placeholders
from hf_lowbit.hf.readiness import DeviceMap, MaxMemory, log_outcome, refuse_too_large, within_container
from hf_lowbit.hf.tensor_parallel import Shards
from hf_lowbit.methods.calibration.layers import Layers
from hf_lowbit.methods.calibration.source import CheckpointWeights, Conversion, FloatWeights
from hf_lowbit.methods.targets import Assignment
from hf_lowbit.nn import modules
from hf_lowbit.nn.devices import choose_backends, packed_modules, prepare_backends
from hf_lowbit.nn.weights import find_weights
from hf_lowbit.planning.fitting import fit
from hf_lowbit.planning.machine.hardware import available_memory
from hf_lowbit.planning.recipe.default_mix import is_mixed
from hf_lowbit.planning.recipe.heads import untie_own_head
from hf_lowbit.planning.recipe.precision import UNDECIDED, automatic_dtype
from hf_lowbit.planning.recipe.skeleton import check_limits


class Outcome(NamedTuple):
    """What outlives a job."""

    config: LowBitConfig
    notes: dict[str, str]
    offload_folders: set[Path]


@dataclasses.dataclass
class LoadJob:
    """All that is known only while a model is loaded or packed. The methods stand in the order of their calls.

    `from_pretrained` goes from `defer_dtype` to `finish_loading`, and `quantize` uses `accept`. Both end in `finish`.
    """

    config: LowBitConfig
    pre_quantized: bool = False
    device_map: DeviceMap = None
    dtype_for_auto: torch.dtype | None = None
    dtype_was_chosen: bool = False
    source_files: list[str] = dataclasses.field(default_factory=list)
    source_conversions: list[Conversion] = dataclasses.field(default_factory=list)
    model: PreTrainedModel | None = None
    """The one that Transformers is filling."""
    placeholders: Placeholders | None = None
    shards: Shards | None = None
    loader: QuantizeOnLoad | None = None
    """Holds the assignment. A packed checkpoint needs none."""
    calibration: Calibration | None = None
    calibrated: Layers | None = None
    adapter_folder: Path | None = None
    adapter: Adapter | None = None

    @property
    def chooses_bits(self) -> bool:
        return not self.pre_quantized and self.config.bits == "auto"

    def defer_dtype(self, model_config: PreTrainedConfig) -> None:
        """Marks the config, so that `choose_dtype` can tell "auto" from a `dtype=` equal to the checkpoint's."""
        notice.pass_over(model_config)
        check_limits(model_config.to_dict())
        if getattr(model_config, "distributed_config", None) is not None:
            compat.require_tensor_parallelism()  # without `Shards`, Transformers would cut packed tensors by bytes
        if self.config.compute_dtype == "auto" and self.dtype_for_auto is None:
            self.dtype_for_auto = automatic_dtype(model_config, self.config, self.device_map)
            model_config.dtype = UNDECIDED

    def choose_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if isinstance(self.config.compute_dtype, torch.dtype):
            return self.config.compute_dtype
        if dtype != UNDECIDED or self.dtype_for_auto is None:
            return dtype
        self.dtype_was_chosen = True
        return self.dtype_for_auto

    def prepare(self, model: PreTrainedModel, files: Iterable[str | Path]) -> None:
        """Checks all that can be checked before a weight is read, and readies the model on the meta device."""
        self.model, self.source_files = model, [str(file) for file in files]
        config, headers = self.config, read_headers(self.source_files)
        if self.pre_quantized:
            serialization.prepare_to_load(model, config, headers)
            modules.refuse_split_ties(model, self.device_map)
            refuse_too_large(model, config, None, self.device_map)
            read_into_huge_pages(self.source_files, available_memory())
            self.placeholders, self.shards = Placeholders(model), Shards(model, config, None)
        else:
            refuse_quantized_source(headers)
            untie_own_head(model, headers)
            if self.adapter_folder is not None:
                self.adapter = Adapter(self.adapter_folder, model)
            assignment = self.assign(model)
            refuse_too_large(model, config, assignment, self.device_map)
            self.placeholders, self.shards = Placeholders(model), Shards(model, config, assignment)
            self.accept(model, assignment, is_final=not (self.chooses_bits and isinstance(self.device_map, str)))
            self.loader = self.loader_for(assignment)
            self.loader.prepare(model, self.shards)

    def assign(self, model: PreTrainedModel, max_memory: MaxMemory | None = None) -> Assignment:
        return fit(model, self.config, self.device_map, max_memory=max_memory)

    def accept(self, model: nn.Module, assignment: Assignment, *, is_final: bool = True) -> None:
        """Reads and checks what the config gives to calibrate on, or warns where it is needed."""
        if self.calibration is not None:
            self.calibration.assignment = assignment
        elif self.config.calibration is not None:
            self.calibration = Calibration(model, self.config, assignment, self.source_files)
        elif is_final:
            warn_of_two_bits(assignment)

    def loader_for(self, assignment: Assignment) -> QuantizeOnLoad:
        return QuantizeOnLoad(assignment, self.config.run_options, self.adapter)

    def conversions(self, own: list[Conversion]) -> list[Conversion]:
        """What Transformers does to the stored tensors, given what it would do for the float model."""
        assert self.model is not None and self.shards is not None
        if self.loader is not None:
            self.source_conversions = own
            return self.loader.conversions(own)
        # A packed checkpoint has the model's own names and layout already. The shards add to this very list later.
        self.shards.conversions += serialization.prefix_changes(self.model)
        return self.shards.conversions

    def limit_memory(self, max_memory: MaxMemory) -> MaxMemory:
        """`max_memory` is known only now, so automatic widths are settled again."""
        max_memory = within_container(without_mps(max_memory))
        if self.chooses_bits and self.model is not None:
            assignment = self.assign(self.model, max_memory)
            self.accept(self.model, assignment)
            self.loader = self.loader_for(assignment)
        return max_memory

    def _float_weights(self, model: PreTrainedModel) -> FloatWeights:
        assert self.loader is not None
        source = CheckpointWeights(model, self.loader.targets.values(), self.source_files, self.source_conversions)
        return source if self.adapter is None else self.adapter.over(source)

    def finish_loading(self, model: PreTrainedModel) -> Outcome:
        """Transformers has read every tensor."""
        assert self.placeholders is not None
        compat.restore_parallel_plans(model)
        if self.loader is None:
            serialization.restore_ties(model)
        else:
            if self.adapter is not None and self.loader.error is None:
                self.loader.missing.difference_update(self.adapter.finish(self._float_weights(model)))
            self.loader.finish(model)
        self.placeholders.enforce(model)
        modules.adapt_to_packed_layers(model)
        choose_backends(model, self.config)
        if self.dtype_was_chosen:
            ensure_headroom(model, self.device_map)
        if self.calibration is not None:
            self.calibrated = self.calibration.run(model, self._float_weights(model))
        if not self.pre_quantized:
            lineage.mark(model, self.adapter is not None)
        return self.finish(model)

    def finish(self, model: PreTrainedModel) -> Outcome:
        """The last steps for a model whose weights are packed and in place."""
        weights = find_weights(model)
        config = model.config.quantization_config = serialization.recorded(model, self.config, weights)
        assert config.record is not None
        if self.calibrated is not None:
            config.record.calibrated = bool(self.calibrated.calibrated)
        log_outcome(model, modules.packed_schemes(model, weights).values(), self.device_map, self.chooses_bits)
        if is_mixed(model, self.config):
            for module in packed_modules(model).values():
                module.has_open_scheme = True
        prepare_backends(model, config)
        stop_threads_before_forks()
        add_acceleration(model, config)
        pin_to_cpu(model)
        add_state_dict_hook(model)
        if not self.pre_quantized:
            note_origin(model, config.record, self.source_files)
        lineage.remember(model)
        attach_publishing(model, config.record)
        on_disk = "disk" in getattr(model, "hf_device_map", {}).values()
        folders = {Path(file).parent.resolve() for file in self.source_files if on_disk}
        return Outcome(config, {} if self.calibrated is None else self.calibrated.notes, folders)
