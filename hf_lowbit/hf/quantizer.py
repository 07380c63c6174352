"""The plugin that Transformers calls while it loads and saves."""

from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_lowbit.calibration import calibrate_loaded, prepare_calibration
from hf_lowbit.config import QUANT_METHOD, LowBitConfig
from hf_lowbit.decode import accelerate_on_cpu, remove_acceleration
from hf_lowbit.formats.headers import read_headers, refuse_quantized_source
from hf_lowbit.hf.headroom import ensure_headroom
from hf_lowbit.hf.loading import QuantizeOnLoad
from hf_lowbit.hf.parallel import Shards
from hf_lowbit.hf.readiness import after_loading, before_loading, within_container
from hf_lowbit.model import checkpoint, modules
from hf_lowbit.model.devices import prepare_backends
from hf_lowbit.pickles import PickledByName
from hf_lowbit.planning.fitting import fit
from hf_lowbit.publish.saving import attach_publishing, detach_publishing
from hf_lowbit.recipe.heads import untie_own_head
from hf_lowbit.recipe.precision import UNDECIDED, automatic_dtype
from hf_lowbit.recipe.skeleton import check_limits


@register_quantizer(QUANT_METHOD)
class LowBitQuantizer(PickledByName, HfQuantizer):
    """Made by `from_pretrained` from a `LowBitConfig`; there is no need to make one."""

    quantization_config: LowBitConfig

    def __init__(self, quantization_config: LowBitConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        # A copy, so that the caller can use the same config for another model.
        record = quantization_config.record if self.pre_quantized else None
        self.quantization_config = quantization_config.replace(record=record)
        self.device_map: Any = None
        self.dtype_was_chosen = False
        self.bits_were_chosen = not self.pre_quantized and quantization_config.bits == "auto"
        self.notes: dict[str, str] = {}
        """Remarks on single weights, by name, for `summary`."""
        self.source_files: list[str] = []
        self.source_conversions: list[Any] = []
        self.offload_folders: set[Path] = set()
        """Where layers that are offloaded to disk go on reading the checkpoint."""
        self._loader: QuantizeOnLoad | None = None
        self._shards: Shards | None = None
        self._empty_model: Any = None

    def update_device_map(self, device_map: Any) -> Any:
        self.device_map = device_map
        return device_map

    def update_attn_implementation(self, config: Any) -> Any:
        # The one hook that sees the config before `dtype="auto"` is resolved from it. A marker there lets
        # `update_dtype` tell "auto" from every explicit `dtype=`, even one equal to the checkpoint's.
        check_limits(config.to_dict())
        if self.quantization_config.compute_dtype == "auto":
            self._automatic_dtype = automatic_dtype(config, self.quantization_config, self.device_map)
            config.dtype = UNDECIDED
        return config

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        requested = self.quantization_config.compute_dtype
        if isinstance(requested, torch.dtype):
            return requested
        self.dtype_was_chosen = dtype == UNDECIDED
        return self._automatic_dtype if self.dtype_was_chosen else dtype

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> Any:
        config, headers = self.quantization_config, read_headers(checkpoint_files)
        self.source_files = [str(file) for file in checkpoint_files or ()]
        if self.pre_quantized:
            checkpoint.prepare_to_load(model, config, headers)
            modules.refuse_split_ties(model, self.device_map)
            before_loading(model, self, None)
            self._shards = Shards(model, config, None)
        else:
            refuse_quantized_source(headers)
            untie_own_head(model, headers)
            assignment = fit(model, config, self.device_map)
            before_loading(model, self, assignment)
            self._empty_model, self._shards = model, Shards(model, config, assignment)
            self.calibration = prepare_calibration(model, config, assignment)
            self._loader = QuantizeOnLoad(assignment, config.run_options)
            self._loader.prepare(model, self._shards)
        return model

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self._loader is not None:
            self.source_conversions = weight_conversions
            return self._loader.conversions(weight_conversions)
        # A packed checkpoint has the model's own names and layout already.
        conversions = [] if self._shards is None else self._shards.conversions
        conversions += checkpoint.prefix_changes(model)  # in place, as the shards add theirs later
        return conversions

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        # The first hook that sees `max_memory`, so automatic widths are settled again.
        max_memory, config = within_container(max_memory), self.quantization_config
        if self.bits_were_chosen:
            assignment = fit(self._empty_model, config, self.device_map, max_memory=max_memory)
            self._loader = QuantizeOnLoad(assignment, config.run_options)
        return max_memory

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loader is not None and param_name in self._loader.targets

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self._loader is not None and param_name in self._loader.targets:
            return self._loader.targets[param_name].scheme.nbytes / param.numel()
        return param.element_size()

    def get_quantize_ops(self) -> QuantizeOnLoad | None:
        return self._loader

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loader, shards = self._loader, self._shards
        self._loader = self._shards = self._empty_model = None
        if shards is not None:
            shards.finish(model)
        if loader is None:
            checkpoint.restore_ties(model)
        else:
            loader.finish(model)
        modules.keep_methods_truthful(model)
        if loader is not None:
            self.record(model)
            ensure_headroom(model, self)
            calibrate_loaded(model, self)
        self.adopt(model)
        if "disk" in getattr(model, "hf_device_map", {}).values():
            self.offload_folders = {Path(file).parent.resolve() for file in self.source_files}
        self.source_files, self.source_conversions = [], []
        return model

    def adopt(self, model: Any) -> None:
        """The last steps for a model whose weights are packed and in place."""
        self.record(model)
        after_loading(model, self)
        prepare_backends(model, self.quantization_config)
        accelerate_on_cpu(model, self.quantization_config)
        attach_publishing(model, self.quantization_config, newly_packed=not self.pre_quantized)

    def record(self, model: Any, tensor_count: int = 0) -> None:
        """Brings the model's config up to date with its layers."""
        self.quantization_config = checkpoint.recorded(model, self.quantization_config, tensor_count)
        model.config.quantization_config = self.quantization_config

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        modules.refuse_sharded(model, "save")
        tensors = checkpoint.tensors_to_save(model)
        self.record(model, checkpoint.stored_count(model, tensors))
        return tensors, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        # Not the `_dequantize` hook, whose default is the config's dtype, and that is stale after `model.to(dtype)`.
        modules.unpack_all(model, dtype)
        self.remove_quantization_config(model)
        detach_publishing(model)
        remove_acceleration(model)
        for module in model.modules():
            vars(getattr(module, "config", module)).pop("_is_quantized", None)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
