"""Every private or undocumented name that we use from Transformers, accelerate, PEFT and torch.

Each has a contract in `tests/test_compat.py`. Where the installed version lacks one, a fast path steps aside, and
anything else raises `UnsupportedVersion` when it is used.
"""

import functools
import importlib
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Mapping
from queue import SimpleQueue
from typing import Any, NoReturn, Self

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.autograd import forward_ad
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.generation import GenerateDecoderOnlyOutput


class UnsupportedVersion(RuntimeError):
    """Not an `AttributeError`, which `getattr` with a default would swallow."""


def _lacks(package: str, name: str, feature: str = "hf_lowbit") -> UnsupportedVersion:
    version = importlib.import_module(package).__version__
    return UnsupportedVersion(
        f"{feature} needs `{name}`, which {package} {version} does not have. "
        f"Upgrade hf_lowbit, or install another version of {package}"
    )


class _Missing(type):
    """Of a stand-in that can be imported and subclassed, and raises on any use."""

    absent: tuple[str, str]

    def _refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise _lacks(*cls.absent)

    __call__ = __getitem__ = __instancecheck__ = _refuse


def _find(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return _Missing(name, (), {"absent": (module.partition(".")[0], f"{module}.{name}")})


def has(*found: object) -> bool:
    """Whether the installed versions have all these names of this module."""
    return not any(isinstance(one, _Missing) for one in found)


def _read(owner: object, name: str, package: str = "transformers") -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _lacks(package, f"{getattr(owner, '__name__', type(owner).__name__)}.{name}") from None


def _transformers_is_before(release: str) -> bool:
    return Version(transformers.__version__) < Version(release)


# Transformers: reading and writing checkpoints

_LOADING = "transformers.core_model_loading"
Concatenate: Any = _find(_LOADING, "Concatenate")
ConversionOps: Any = _find(_LOADING, "ConversionOps")
MergeModulelist: Any = _find(_LOADING, "MergeModulelist")
PrefixChange: Any = _find(_LOADING, "PrefixChange")
WeightConverter: Any = _find(_LOADING, "WeightConverter")
WeightRenaming: Any = _find(_LOADING, "WeightRenaming")
dot_natural_key = _find(_LOADING, "dot_natural_key")
rename_source_key = _find(_LOADING, "rename_source_key")
revert_weight_conversion = _find(_LOADING, "revert_weight_conversion")
get_model_conversion_mapping = _find("transformers.conversion_mapping", "get_model_conversion_mapping")
remove_tied_weights_from_state_dict = _find("transformers.modeling_utils", "remove_tied_weights_from_state_dict")
get_device = _find("transformers.integrations.accelerate", "get_device")
no_tie_weights = _find("transformers.initialization", "no_tie_weights")
meta_device_safe_creation_ops = _find("transformers.initialization", "meta_device_safe_creation_ops")


CONVERTS_GGUF_TOKENIZERS = not _transformers_is_before("5.27")
"""5.17 leaves out the start token and takes it for the end token. The releases between are untried."""


def require_gguf_tokenizers() -> None:
    if not CONVERTS_GGUF_TOKENIZERS:
        raise UnsupportedVersion(
            f"the tokenizer of a GGUF file needs transformers 5.27, since {transformers.__version__} may get its "
            "start and end tokens wrong. Upgrade transformers, or use the float model's tokenizer"
        )


def apply_renamings(key: str, renamings: Iterable[WeightRenaming]) -> str:
    return rename_source_key(key, list(renamings), [])[0]


def set_weight_conversions(model: PreTrainedModel, conversions: list[Any] | None) -> None:
    """Those that saving reverts. `None` stands for the family's own."""
    model._weight_conversions = conversions


def keys_ignored_on_save(model: nn.Module) -> set[str]:
    return set(_read(model, "_keys_to_ignore_on_save") or ()) if isinstance(model, PreTrainedModel) else set()


def ignore_missing_keys(model: PreTrainedModel, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_missing = {*(_read(model, "_keys_to_ignore_on_load_missing") or ()), *patterns}


def ignore_unexpected_keys(model: PreTrainedModel, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_unexpected = {*(_read(model, "_keys_to_ignore_on_load_unexpected") or ()), *patterns}


def dtype_plan(model: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By pattern, the parameters that are loaded in another dtype than the model's."""
    return _read(model, "_get_dtype_plan")(dtype)


def float32_modules(model: nn.Module) -> Iterable[str]:
    """The names of those that the model requires in float32, whatever its dtype."""
    return (_read(model, "_keep_in_fp32_modules_strict") or ()) if isinstance(model, PreTrainedModel) else ()


def extend_next_dtype_plan(model: PreTrainedModel, first: Callable[[], Mapping[str, torch.dtype | None]]) -> None:
    """Puts these rules before the model's own, the one time that the loader asks."""
    _read(model, "_get_dtype_plan")

    def extended(dtype: torch.dtype) -> dict[str, torch.dtype | None]:
        del model._get_dtype_plan
        return {**first(), **dtype_plan(model, dtype)}

    model._get_dtype_plan = extended


def has_adapter(model: nn.Module) -> bool:
    """Whether it was given one through Transformers, which then saves only that."""
    return isinstance(model, PreTrainedModel) and _read(model, "_hf_peft_config_loaded")


def is_from_loader(value: object) -> bool:
    """Whether Transformers read this tensor from a checkpoint."""
    return getattr(value, "_is_hf_initialized", False)


def forget_initialized(module: nn.Module) -> None:
    vars(module).pop("_is_hf_initialized", None)


def forget_quantized(config: object) -> None:
    vars(config).pop("_is_quantized", None)


# Transformers: configs and classes

NAME_OR_PATH_KEY = "_name_or_path"
get_relative_imports = _find("transformers.dynamic_module_utils", "get_relative_imports")
render_jinja_template = _find("transformers.utils.chat_template_utils", "render_jinja_template")


def commit_hash(config: PreTrainedConfig) -> str | None:
    """Of the Hub revision that the config came from, in the versions that keep it there."""
    return getattr(config, "_commit_hash", None)


def model_from_config(architecture: type[PreTrainedModel], config: PreTrainedConfig, dtype: Any) -> PreTrainedModel:
    return _read(architecture, "_from_config")(config, dtype=dtype)


def auto_class_takes(auto_class: type, config: PreTrainedConfig) -> bool:
    return type(config) in _read(auto_class, "_model_mapping")


# Transformers: attention

ALL_ATTENTION_FUNCTIONS = _find("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS")
sdpa_attention_forward = _find("transformers.integrations.sdpa_attention", "sdpa_attention_forward")
SiLUActivation: Any = _find("transformers.activations", "SiLUActivation")


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_attn_implementation", None)


def can_choose_attention() -> bool:
    return has(ALL_ATTENTION_FUNCTIONS, sdpa_attention_forward) and hasattr(PreTrainedConfig, "_attn_implementation")


class ChoosesAttention:
    """For a stand-in of a config: attention modules take the function that `chosen_attention` names."""

    def chosen_attention(self) -> str | None:
        raise NotImplementedError

    @property
    def _attn_implementation(self) -> str | None:
        return self.chosen_attention()


# Transformers: decoder layers and their caches

GradientCheckpointingLayer: Any = _find("transformers.modeling_layers", "GradientCheckpointingLayer")
DynamicSlidingWindowLayer: Any = _find("transformers.cache_utils", "DynamicSlidingWindowLayer")
LinearAttentionLayer: Any = _find("transformers.cache_utils", "LinearAttentionLayer")
_BATCHING = "transformers.generation.continuous_batching"
_CAPTURING = "transformers.utils.output_capturing"
_collector = _find(_CAPTURING, "_active_collector")


def is_capturing_hook(hook: object) -> bool:
    """Whether it is one that Transformers leaves behind once it has been asked for hidden states or attentions."""
    return has(_collector) and getattr(hook, "__module__", None) == _CAPTURING


def captures_inside_layers() -> bool:
    """Whether those hooks now collect anything but hidden states, which they take from a layer as a whole."""
    return any("hidden_states" not in name for name in _collector.get() or ())


@functools.cache
def _paging_classes() -> tuple[Any, Any]:
    """Looked up late, since importing them is slow."""
    allocator = _find(f"{_BATCHING}.cache_allocators.full_attention", "FullAttentionCacheAllocator")
    return _find(_BATCHING, "PagedAttentionCache"), allocator


def paged_layer(cache: Any, index: int, options: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """Under continuous batching, a full-attention layer's pools of keys and of values, as `[slot, head, size]`, and
    the slots that this pass writes and reads. `None` for any other cache or layer."""
    if "write_index" not in options or "update" in vars(cache):
        return None
    allocator: Any = getattr(cache, "layer_to_allocator", {}).get(index)
    if (type(cache), type(allocator)) != _paging_classes() or not hasattr(allocator, "_kv_token_views"):
        return None
    written, read = options["write_index"][allocator.index], options["read_index"][allocator.index]
    return *allocator._kv_token_views[index], written, read if len(read) else written


# Transformers: generating

CACHE_ARGUMENT = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
LOOP_ARGUMENTS_METHOD = "_extract_generation_mode_kwargs"
"""Of a generating model: picks the arguments, such as the streamer, that `generate` hands its decoding loop."""


def plain_decoding(
    model: PreTrainedModel, input_ids: Tensor, processors: Any, criteria: Any, config: Any, *rest: Any
) -> Any:
    """Transformers' own loop. `rest` is `synced_gpus`, the streamer and the model's arguments."""
    synced_gpus, streamer, model_kwargs = rest
    if config.num_beams > 1:
        if streamer is not None:
            raise ValueError("`streamer` cannot be used with beam search")
        return _read(model, "_beam_search")(input_ids, processors, criteria, config, synced_gpus, **model_kwargs)
    return _read(model, "_sample")(input_ids, processors, criteria, config, synced_gpus, streamer, **model_kwargs)


def prefill(model: PreTrainedModel, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> Any:
    """The outputs for the part of the prompt that the cache does not hold."""
    return _read(model, "_prefill")(input_ids, config, model_kwargs, is_first_iteration=True)


def advance_model_kwargs(model: PreTrainedModel, outputs: Any, kwargs: dict[str, Any], tokens: int) -> dict[str, Any]:
    """Makes the mask, the positions and the like longer, in place."""
    for _ in range(tokens):  # not every model honours `num_new_tokens`
        kwargs = _read(model, "_update_model_kwargs_for_generation")(outputs, kwargs)
    return kwargs


def last_logits_on(model: PreTrainedModel, cache: Any) -> dict[str, Any]:
    """The arguments of a pass on top of this cache that needs only its last logits."""
    return {CACHE_ARGUMENT: cache} | ({"logits_to_keep": 1} if _read(model, "_supports_logits_to_keep")() else {})


def compiles_whole(model: PreTrainedModel) -> bool:
    """Whether it takes a static cache, and then compiles to one graph."""
    return _read(model, "_can_compile_fullgraph")


def is_stateful(model: PreTrainedModel) -> bool:
    """Whether it has a recurrent state. Later versions keep every such state in a layer of the cache."""
    layers = transformers.DynamicCache(config=model.config).layers
    return getattr(model, "_is_stateful", False) or any(hasattr(layer, "conv_states") for layer in layers)


# Transformers: experts

_EXPERTS_HAVE_NO_NORM = _transformers_is_before("5.21.1")


def follows_experts_protocol(float_class: type) -> bool:
    """Whether Transformers' `use_experts_implementation` describes the class, as it does for most mixtures."""
    return hasattr(float_class, "_apply_gate")


def apply_gate(experts: nn.Module, gate_up: Tensor) -> Tensor:
    return _read(experts, "_apply_gate")(gate_up)


def has_post_expert_norm(experts: nn.Module) -> bool:
    if _EXPERTS_HAVE_NO_NORM:
        return getattr(experts, "has_post_expert_norm", False)
    return _read(experts, "has_post_expert_norm")


def apply_post_expert_norm(experts: nn.Module, outputs: Tensor, indices: Tensor) -> Tensor:
    return _read(experts, "_apply_post_expert_norm")(outputs, indices)


def may_be_expert_parallel(experts: nn.Module) -> bool:
    """True where Transformers does not say, since masking the experts of other ranks is harmless on one rank."""
    return getattr(experts, "_is_expert_parallel", True)


# Transformers: tensor parallelism. Its modules are imported only when it is asked for.

_PARALLEL = {
    "DtensorShardOperation": "transformers.distributed.sharding_utils",
    "ALL_PARALLEL_STYLES": "transformers.distributed.parallel_utils",
}


def require_tensor_parallelism() -> None:
    absent = [f"{module}.{name}" for name, module in _PARALLEL.items() if not has(_find(module, name))]
    if not hasattr(PreTrainedModel, "_resolve_parallel_plans"):
        absent.append("PreTrainedModel._resolve_parallel_plans")
    if absent:
        raise _lacks("transformers", absent[0], "tensor parallelism with hf_lowbit")


def shard_like(sharded: Tensor, whole: Tensor) -> Tensor:
    """This rank's part of `whole`, cut as the DTensor is."""
    return _find(_PARALLEL["DtensorShardOperation"], "DtensorShardOperation")(sharded).shard_tensor(whole)


def parallel_style(name: str) -> Any:
    return _find(_PARALLEL["ALL_PARALLEL_STYLES"], "ALL_PARALLEL_STYLES")[name]


def mesh_manager(model: PreTrainedModel) -> Any:
    return _read(model, "_mesh_manager")


def resolve_parallel_plans(model: PreTrainedModel, distributed: Any) -> Any:
    """The tensor, expert and FSDP plans as Transformers has them, even while they are overridden."""
    return _read(type(model), "_resolve_parallel_plans")(model, distributed)


def override_parallel_plans(model: PreTrainedModel, resolve: Callable[[Any], Any]) -> None:
    require_tensor_parallelism()
    model._resolve_parallel_plans = resolve


def restore_parallel_plans(model: PreTrainedModel) -> None:
    vars(model).pop("_resolve_parallel_plans", None)


def mark_sharded(module: nn.Module) -> None:
    """Has Transformers hand the module plain local tensors."""
    vars(module)["_hf_quantized_needs_local_tp"] = True


def is_sharded(module: nn.Module) -> bool:
    return "_hf_quantized_needs_local_tp" in vars(module)


# Transformers: the server, which documents only its command line

load_image = _find("transformers.image_utils", "load_image")
is_serve_available = _find("transformers.utils.import_utils", "is_serve_available")


def _serve_command() -> Any:
    return _find("transformers.cli.serve", "Serve")


def server_takes_an_engine() -> bool:
    run = getattr(_serve_command(), "run", None)
    return run is not None and "engine_connection" in inspect.signature(run).parameters


def stock_server_app(name: str, **options: Any) -> tuple[Any, PreTrainedModel, Any]:
    """The ASGI application of an older `transformers serve`, and the model and processor that it loaded itself."""
    if "non_blocking" not in inspect.signature(_serve_command()).parameters:
        raise _lacks("transformers", "Serve(non_blocking=...)", "serving")

    class Unstarted(_serve_command()):  # type: ignore[misc]
        def start_server(self) -> None:
            pass

    command = Unstarted(name, non_blocking=True, **options)
    models = command._model_manager
    model, processor = models.load_model_and_processor(models.process_model_name(name))
    return command.server.config.app, model, processor


def server_app(
    name: str,
    model: PreTrainedModel,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    put_request: Callable[[tuple[Any, ...]], None],
    results: SimpleQueue[Any],
) -> Any:
    """The ASGI application of `transformers serve` alone, as each process of its `--api-server-count` runs it."""

    def part(module: str, member: str) -> Any:
        return _find(f"transformers.cli.serving.{module}", member)

    loader = types.SimpleNamespace(
        load_config=lambda name: (model.config, model.generation_config), load_processor=lambda name: processor
    )
    state, connection = part("utils", "GenerationState")(), (types.SimpleNamespace(put=put_request), results, 0)
    models = part("model_manager", "ModelManager")(loader, state, force_model=name, engine_connection=connection)
    return part("server", "build_server")(
        models,
        part("chat_completion", "ChatCompletionHandler")(models, state),
        completion_handler=part("completion", "CompletionHandler")(models, state),
        response_handler=part("response", "ResponseHandler")(models, state),
        transcription_handler=part("transcription", "TranscriptionHandler")(models),
        systemone_handler=part("systemone", "SystemOneHandler")(models, state),
    )


# accelerate


def offload_hooks(module: nn.Module) -> list[Any]:
    """Those of accelerate's hooks that bring the module's tensors in for each call."""
    hook = getattr(module, "_hf_hook", None)
    return [one for one in getattr(hook, "hooks", [hook]) if getattr(one, "offload", False)]


# torch: modules

SHARDS_INTEGERS = Version(torch.__version__).release >= (2, 12)


def refuse_sharding_without_integers(recurse: bool, remove_duplicate: bool) -> None:
    """Given the arguments of `named_parameters`. With these, `fully_shard` lists what it is about to replace."""
    if not (SHARDS_INTEGERS or recurse or remove_duplicate) and torch.distributed.is_initialized():
        raise UnsupportedVersion(
            f"FSDP2 on a packed model needs torch 2.12, since {torch.__version__} cannot shard integers. "
            "Upgrade torch, or use DistributedDataParallel"
        )


tree_leaves = _find("torch.utils._pytree", "tree_leaves")
tree_map_only = _find("torch.utils._pytree", "tree_map_only")
_GLOBAL_HOOKS = [_find("torch.nn.modules.module", f"_global_forward_{kind}") for kind in ("hooks", "pre_hooks")]


def flatten_like_a_dict(kind: type) -> None:
    """To `torch.func` and `torch.export`, a subclass of a dict would otherwise be a leaf."""
    register = _find("torch.utils._pytree", "register_pytree_node")
    register(kind, lambda one: ([*one.values()], [*one]), lambda values, keys: kind(zip(keys, values, strict=True)))


def state_dict_hooks(module: nn.Module) -> dict[int, Any]:
    return getattr(module, "_state_dict_hooks", {})


def replace_state_dicts(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Unlike a public hook, this one may return another dict."""
    _read(module, "_register_state_dict_hook", "torch")(hook)


def may_have_global_hooks() -> bool:
    return any(_GLOBAL_HOOKS)  # a stand-in is true


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """torch's own, which stay current."""
    return [_read(module, name, "torch") for name in ("_forward_hooks", "_forward_pre_hooks")]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return _read(module, "_forward_pre_hooks", "torch")


def remove_forward_pre_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Needs no handle, which a copy of the model would not have."""
    hooks = forward_pre_hooks(module)
    for key in [key for key, hook in hooks.items() if is_ours(hook)]:
        del hooks[key]
        _read(module, "_forward_pre_hooks_with_kwargs", "torch").pop(key, None)


def remove_state_dict_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Without its handle, which a copy or a pickle of the module does not carry along."""
    for hooks in (_read(module, "_state_dict_pre_hooks", "torch"), state_dict_hooks(module)):
        for key in [key for key, registered in hooks.items() if registered is hook]:
            del hooks[key]


class Replicated:
    """For a module that has a say in the copies that `DataParallel` makes of it."""

    def adopt(self, replica: Self) -> None:
        """Called before the replica is given its tensors."""
        raise NotImplementedError

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[misc]
        self.adopt(replica)
        return replica


def state_metadata(state_dict: Any, prefix: str) -> dict[str, Any]:
    """What `load_state_dict` will hand to the module of this prefix."""
    return getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return _read(module, "_non_persistent_buffers_set", "torch")


# torch: tensors

make_wrapper_subclass = _find("torch", "Tensor._make_wrapper_subclass")
DisableTorchFunctionSubclass = _find("torch._C", "DisableTorchFunctionSubclass")
set_requires_grad = _find("torch", "Tensor.requires_grad.__set__")
any_autocast = _find("torch._C", "_is_any_autocast_enabled")
_NoDispatch = _find("torch._C", "_DisableTorchDispatch")
_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
_functorch_is_active = _find("torch._C", "_are_functorch_transforms_active")
_SEES_TRANSFORMS = has(_dispatch_modes, _functorch_is_active)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether anything but autograd has to see a matmul as an operator."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or bool(_dispatch_modes()) or is_transformed()


def is_plain_inference() -> bool:
    """Whether nothing is recording torch's operations, so that they can be bypassed."""
    return _SEES_TRANSFORMS and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or is_recorded())


def give_memory(wrapper: Tensor, values: Tensor) -> None:
    """Has a wrapper subclass point at the memory of a tensor of its shape."""
    with DisableTorchFunctionSubclass(), _NoDispatch(), torch.inference_mode(wrapper.is_inference()), torch.no_grad():
        wrapper.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())


class LoadedParameter:
    """For a tensor subclass: `isinstance(tensor, Parameter)` holds, and Transformers does not initialise it again."""

    _is_param = True
    _is_hf_initialized = True


def written_arguments(operation: Any, args: Iterable[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What this call of an ATen operator writes to."""
    arguments = _read(operation, "_schema", "torch").arguments
    given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **kwargs}
    return tree_leaves([given.get(one.name) for one in arguments if one.alias_info and one.alias_info.is_write])


def torch_extension_file() -> str:
    return _read(_read(torch, "_C", "torch"), "__file__", "torch")


def write_count(tensor: Tensor) -> int:
    """Grows with each change in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else _read(tensor, "_version", "torch")


def local_tensor(tensor: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    return _read(tensor, "_local_tensor", "torch") if hasattr(tensor, "placements") else tensor


# torch: the baselines of benchmarks

has_avx512_bf16 = _find("torch.cpu", "_is_avx512_bf16_supported")


def int4_operators(on_gpu: bool) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """torch's own 4-bit tiling and matmul."""
    suffix = "" if on_gpu else "_for_cpu"
    tile = _find("torch", f"ops.aten._convert_weight_to_int4pack{suffix}")
    return tile, _find("torch", f"ops.aten._weight_int4pack_mm{suffix}")
