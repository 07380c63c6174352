"""Inputs of the right shapes for a model of any kind, from its config."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

DEFAULT_CONTEXT = 4096
LONGEST_CONTEXT = 1 << 24
CONTEXT_FIELDS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
AUDIO_SECONDS, SAMPLES_A_SECOND, FRAMES_A_SECOND = 30, 16_000, 100
USUAL_IMAGE_SIZE, USUAL_MEL_BINS = 224, 80


def longest_context(model_config: Any) -> int | None:
    text = model_config.get_text_config(decoder=True)
    lengths = (getattr(text, field, None) for field in CONTEXT_FIELDS)
    return next((length for length in lengths if type(length) is int and length > 0), None)


def default_context(model_config: Any) -> int:
    return min(longest_context(model_config) or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def _image_shape(config: Any) -> tuple[int, ...]:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
    size = getattr(vision, "image_size", USUAL_IMAGE_SIZE)
    return (getattr(vision, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))


def _feature_shape(config: Any, seconds: int) -> tuple[int, ...]:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return config.num_mel_bins, 2 * config.max_source_positions  # Whisper takes no other length
    holders = (config, getattr(config, "encoder_config", None))
    fields = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    bins = next(filter(None, (getattr(holder, field, None) for holder in holders for field in fields)), USUAL_MEL_BINS)
    return seconds * FRAMES_A_SECOND, bins


def example_inputs(model: PreTrainedModel, length: int, seconds: int = AUDIO_SECONDS) -> dict[str, torch.Tensor]:
    """Zeros for one example: `length` tokens, and an image or audio where the model cannot run without."""
    accepted, config, main = inspect.signature(model.forward).parameters, model.config, model.main_input_name
    shapes: dict[str, tuple[int, ...]] = {}
    if main == "input_features":
        shapes[main] = _feature_shape(config, seconds)
    elif main == "input_values":
        shapes[main] = (seconds * SAMPLES_A_SECOND,)
    elif main == "pixel_values" or (
        "pixel_values" in accepted and "return_loss" in accepted
    ):  # the latter is CLIP's kind
        shapes["pixel_values"] = _image_shape(config)
    inputs = {name: torch.zeros(1, *shape, dtype=config.dtype) for name, shape in shapes.items()}
    tokens = [name for name in ("input_ids", "decoder_input_ids") if name in accepted]
    return inputs | {name: torch.zeros(1, length, dtype=torch.long) for name in tokens}
