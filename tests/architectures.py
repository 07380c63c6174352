"""Builds any model type of the installed Transformers at a tiny size, by shrinking the fields of its default config."""

import inspect

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from hf_lowbit.nn.weights import find_weights

WIDTH, HEADS, VOCAB, EXPERTS, IMAGE, PATCH, MELS = 128, 4, 320, 4, 32, 8, 80
MOST_PARAMETERS = 16_000_000
TEXT = torch.randint(5, 200, (2, 12), generator=torch.Generator().manual_seed(0))

SMALL_VALUES = {
    "hidden_size d_model n_embd emb_dim embed_dim dim embedding_size word_embed_proj_dim input_embedding_size": WIDTH,
    "output_embedding_size lru_width attention_hidden_size out_hidden_size embedding_dim pooler_hidden_size": WIDTH,
    "projection_dim output_dim d_embed true_hidden_size hidden_size_global": WIDTH,
    "intermediate_size ffn_dim d_ff n_inner dff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner": 2 * WIDTH,
    "intermediate_size_mlp dense_intermediate_size feed_forward_size dim_ff hidden_dim": 2 * WIDTH,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size": 96,
    "moe_shared_expert_intermediate_size": 96,
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": HEADS,
    "attention_heads num_key_value_heads num_encoder_attention_heads num_decoder_attention_heads": HEADS,
    "linear_num_key_heads linear_num_value_heads index_n_heads linear_num_heads swa_num_attention_heads": HEADS,
    "swa_num_key_value_heads index_num_heads indexer_n_heads": HEADS,
    "linear_head_dim swa_head_dim indexer_head_dim": 32,
    "head_dim d_kv d_head dim_head kv_channels v_head_dim q_lora_rank kv_lora_rank global_head_dim": WIDTH // HEADS,
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input attention_head_size index_head_dim": 32,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size": 16,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "vocab_size vocab_size_per_layer_input decoder_vocab_size src_vocab_size tgt_vocab_size": VOCAB,
    "unpadded_vocab_size encoder_hash_byte_group_vocab": VOCAB,
    "num_local_experts num_experts n_routed_experts moe_num_experts zero_expert_num": EXPERTS,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group num_expert_group topk_group n_groups mamba_n_groups first_k_dense_replace n_shared_experts": 1,
    "num_kv_shared_layers": 0,
    "mm_tokens_per_image": 4,
    "image_size": IMAGE,
    "patch_size": PATCH,
}
SMALL_FIELDS = {field: value for fields, value in SMALL_VALUES.items() for field in fields.split()}
DEPTH_FIELDS = {
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth"),
    *("num_decoder_layers", "num_encoder_layers", "num_blocks"),
}
# Tried in turn on top of the small fields, until a model builds and runs. `None` restores the default.
VARIATIONS = [
    {},
    {"fill": True},
    {"depth": 4},
    {"depth": 8, "fill": True},
    {"mamba_d_head": 32, "mamba_head_dim": 32, "mamba_d_ssm": 2 * WIDTH, "num_heads": 8},
    {"head_dim": 16, "fill": True},
    {"head_dim": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "num_heads": 1},
    {"num_key_value_heads": 1},
    {"num_key_value_heads": 2, "head_dim": None},
    {"attn_layer_indices": [1], "layer_types": ["linear_attention", "full_attention"], "mamba_d_head": 32},
    {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    {"num_experts_per_tok": 1, "num_key_value_heads": 2},
    {"axial_pos_embds_dim": [32, 96], "axial_pos_shape": [4, 8], "max_position_embeddings": 32},
    {"default_language": "en_XX"},
    {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 64},
]


def small_fields(default, variation):
    """The constructor arguments that make this config, and those nested in it, small."""
    depth, fields = variation.get("depth", 2), {}
    layers = next((vars(default)[name] for name in sorted(DEPTH_FIELDS) if vars(default).get(name)), None)
    accepted = inspect.signature(type(default).__init__).parameters
    for name, value in vars(default).items():
        aliases = [name, *(alias for alias, real in default.attribute_map.items() if real == name)]
        small = next((SMALL_FIELDS[alias] for alias in aliases if alias in SMALL_FIELDS), None)
        if isinstance(value, PreTrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            fields[name] = kind | small_fields(value, variation)
        elif not (name in accepted or name in default.attribute_map.values()):
            continue
        elif name in variation and name != "depth":
            fields |= {} if variation[name] is None else {name: variation[name]}
        elif name in DEPTH_FIELDS and isinstance(value, int):
            fields[name] = depth
        elif small is not None and (type(value) is int or (value is None and variation.get("fill"))):
            fields[name] = small
        elif name.endswith("intermediate_size") and value:
            fields[name] = [2 * WIDTH] * depth if isinstance(value, list) else 96
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            fields[name] = value if isinstance(value, int) and value < 5 else VOCAB - 1 - len(fields)
        elif isinstance(value, list | tuple) and len(value) == layers:
            # One entry a layer: keep one of each kind.
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            fields[name] = [kinds[index % len(kinds)] for index in range(depth)]
        elif name == "is_decoder" and variation.get("decoder"):
            fields[name] = True
    return fields


def example_inputs(model, family):
    config, generator = model.config, torch.Generator().manual_seed(0)
    accepted = inspect.signature(model.forward).parameters
    inputs = {"input_ids": TEXT}
    if family == "causal":
        return inputs
    if family == "vision":
        inputs = {"pixel_values": torch.randn(2, 3, IMAGE, IMAGE, generator=generator)}
    elif family == "vision-language":
        return _image_and_text(model, accepted, generator)
    elif model.main_input_name == "input_values":
        inputs = {"input_values": torch.randn(2, 4000, generator=generator)}
    elif hasattr(config, "num_mel_bins"):
        inputs = {"input_features": torch.randn(1, MELS, 2 * config.max_source_positions, generator=generator)}
    elif model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(2, 64, MELS, generator=generator)}
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = TEXT[: len(next(iter(inputs.values())))]
    return inputs


def _image_and_text(model, accepted, generator):
    image = {"pixel_values": torch.randn(2, 3, IMAGE, IMAGE, generator=generator)}
    if "image_grid_thw" in accepted:
        frames = getattr(model.config.vision_config, "temporal_patch_size", 1)
        patches = torch.randn(32, 3 * frames * PATCH * PATCH, generator=generator)
        image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}
    token = getattr(model.config, "image_token_id", None)
    if token is None:
        return {"input_ids": TEXT, **image}
    features = model.get_image_features(**image).pooler_output[0]
    ids = torch.cat([TEXT[:, :2], torch.full((2, features.shape[-2]), token), TEXT], dim=1)
    kinds = {"mm_token_type_ids": (ids == token).int()} if "mm_token_type_ids" in accepted else {}
    return {"input_ids": ids, **image, **kinds}


@torch.no_grad()
def outputs(model, inputs):
    """The logits, or else the last hidden state."""
    cast = {name: value.to(model.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
    torch.manual_seed(0)  # some models draw random numbers even in evaluation
    result = model(**cast)
    return next(result[key] for key in ("logits", "image_embeds", "last_hidden_state") if key in result).float()


@torch.no_grad()
def _randomize(model):
    """Stock initialisation leaves some layers at zero and the rest too small for a fault in one to show."""
    for weight in find_weights(model).values():
        weight.tensor.normal_(std=0.5 * weight.shape[-1] ** -0.5)
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or not parameter.any():
            parameter.normal_(std=0.05)


def build(model_type, auto="AutoModelForCausalLM", family="causal", **overrides):
    """A tiny float32 model that runs, and inputs for it. `LookupError` if the generic fields give none."""
    errors = []
    for variation in VARIATIONS:
        try:
            fields = small_fields(AutoConfig.for_model(model_type), variation | {"decoder": family == "causal"})
            config = AutoConfig.for_model(model_type, **fields | overrides)
            with torch.device("meta"):
                size = getattr(transformers, auto).from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"still has {size:,} parameters")
            torch.manual_seed(0)
            model = getattr(transformers, auto).from_config(config, dtype=torch.float32).eval()
            _randomize(model)
            with torch.no_grad():
                inputs = example_inputs(model, family)
            if not outputs(model, inputs).isfinite().all():
                raise ValueError("the float model's output is not finite")
            return model, inputs
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    raise LookupError(f"{model_type} does not build at a tiny size: {errors[0]}")
