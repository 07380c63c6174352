"""The inputs that a model is calibrated on."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from transformers import AutoTokenizer, PreTrainedModel

from hf_lowbit import compat
from hf_lowbit.methods.calibration.texts import cleaned, read_texts
from hf_lowbit.nn.model_config import text_field

SEQUENCES = 16
SEQUENCE_TOKENS = 256
SEQUENCES_PER_BATCH = 4
FEWEST_TOKENS = 256
MOST_BATCHES = 64
PIECE_CHARACTERS = 4096
DECODER_TOKENS = 64

Item = TypeVar("Item")


class Batch(NamedTuple):
    """The arguments of one forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def placed(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        def place(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        return Batch(*compat.tree_map_only(torch.Tensor, place, (self.args, self.kwargs)))

    def run(self, model: nn.Module) -> Any:
        takes_cache = hasattr(model, "config") and "use_cache" in inspect.signature(model.forward).parameters
        return model(*self.args, **({"use_cache": False} if takes_cache else {}) | self.kwargs)

    def real_rows(self, inputs: torch.Tensor) -> torch.Tensor | None:
        """Which rows of a layer's `[batch, length, features]` input are not padding, where a mask says so."""
        for name in ("attention_mask", "decoder_attention_mask"):
            mask = self.kwargs.get(name)
            if isinstance(mask, torch.Tensor) and mask.shape == inputs.shape[:-1]:
                return mask.flatten().to(inputs.device) != 0
        return None


def sequence_tokens(model: nn.Module) -> int:
    positions = text_field(model, "max_position_embeddings")
    return positions if 1 < positions < SEQUENCE_TOKENS else SEQUENCE_TOKENS


def spread(items: Sequence[Item], count: int) -> list[Item]:
    """At most `count` items, evenly spaced, so that a long file is not judged by its first page."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def token_batches(model: PreTrainedModel, sequences: torch.Tensor) -> list[Batch]:
    batches = []
    for tokens in sequences.split(SEQUENCES_PER_BATCH):
        kwargs = {"input_ids": tokens}
        if model.config.is_encoder_decoder:
            kwargs["labels"] = tokens.contiguous()  # from which the model makes its decoder's inputs
        batches.append(Batch((), kwargs))
    return batches


def _revision(model: PreTrainedModel, source_files: Sequence[str]) -> dict[str, Any]:
    """Where in the Hub's cache the weights came from. Transformers tells a quantizer only their paths."""
    if not os.path.isdir(model.config.name_or_path):
        for folder in Path(source_files[0]).parents if source_files else ():
            if folder.parent.name == "snapshots":
                return {"revision": folder.name, "cache_dir": folder.parents[2]}
    return {"revision": compat.commit_hash(model.config)}


def _tokenizer(model: PreTrainedModel, source_files: Sequence[str]) -> Any:
    name = model.config.name_or_path
    advice = 'Pass token batches instead: calibration=[tokenizer(text, return_tensors="pt") for text in texts]'
    try:
        revision = _revision(model, source_files)
        tokenizer = AutoTokenizer.from_pretrained(name, **revision, trust_remote_code=False) if name else None
    except Exception as error:
        raise ValueError(f"calibration texts need a tokenizer, and that of {name} does not load. {advice}") from error
    # For a folder without tokenizer files, Transformers makes up one that knows only its special tokens.
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise ValueError(f"calibration texts need a tokenizer, and {name or 'this model'} has none. {advice}")
    return tokenizer


def _windows(model: PreTrainedModel, texts: list[str], origin: str, source_files: Sequence[str]) -> torch.Tensor:
    tokenizer, length = _tokenizer(model, source_files), sequence_tokens(model)
    pieces = [text[at : at + PIECE_CHARACTERS] for text in texts for at in range(0, len(text), PIECE_CHARACTERS)]
    # Far more characters than the windows can hold, yet few enough to tokenize at once.
    wanted = len(pieces) * 32 * SEQUENCES * length // sum(map(len, pieces))
    encoded = tokenizer([f"{piece}\n" for piece in spread(pieces, wanted + 1)], add_special_tokens=False, verbose=False)
    tokens = [token for piece in encoded.input_ids for token in piece]
    if len(tokens) < FEWEST_TOKENS:
        raise ValueError(
            f"{origin} gives {len(tokens)} tokens, and calibration needs at least {FEWEST_TOKENS} "
            f"(it reads up to {SEQUENCES * length}). Give more text, or use calibration='self'."
        )
    framed = tokenizer("a", return_special_tokens_mask=True)
    special = framed.special_tokens_mask
    opening, closing = framed.input_ids[: special.index(0)], framed.input_ids[len(special) - special[::-1].index(0) :]
    step = length - len(opening) - len(closing)
    starts = spread(range(0, len(tokens) - step + 1, step), SEQUENCES)
    windows = torch.tensor([opening + tokens[start : start + step] + closing for start in starts])
    if windows.max() >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"the tokenizer of {model.config.name_or_path} has more tokens than the model")
    return windows


def _as_batch(item: Any, index: int) -> Batch:
    if isinstance(item, Mapping) and any(isinstance(value, torch.Tensor) for value in item.values()):
        return Batch((), dict(item))
    args = tuple(item) if isinstance(item, list | tuple) else (item,)
    if not any(isinstance(value, torch.Tensor) for value in args):
        raise ValueError(
            f"calibration[{index}] is a {type(item).__name__} without tensors. Give only texts, or only batches: "
            'tensors, or dicts of them such as a processor makes with return_tensors="pt".'
        )
    return Batch(args, {})


def _reads_tokens(model: PreTrainedModel) -> bool:
    return hasattr(model, "config") and getattr(model, "main_input_name", None) == "input_ids"


def given_batches(model: PreTrainedModel, calibration: Any, source_files: Sequence[str] = ()) -> list[Batch] | None:
    """The checked batches for a config's `calibration`, or `None` if the model is to write its own."""
    name, own_inputs = type(model).__name__, "a list of its input batches, such as its processor makes"
    if calibration == "self":
        if _reads_tokens(model) and model.can_generate() and not model.config.is_encoder_decoder:
            return None
        instead = "texts or the path of a text file" if _reads_tokens(model) else own_inputs
        raise ValueError(f"calibration='self' needs a model that writes text unprompted. For {name}, pass {instead}.")
    if not isinstance(calibration, str) and not all(isinstance(item, str) for item in calibration):
        return spread([_as_batch(item, index) for index, item in enumerate(calibration)], MOST_BATCHES)
    if not _reads_tokens(model):
        raise ValueError(f"{name} cannot be calibrated on text. Pass {own_inputs}.")
    if isinstance(calibration, str):
        texts, origin = read_texts(calibration), f"the calibration file {calibration}"
    else:
        texts, origin = cleaned(calibration), "the list of calibration texts"
    if not texts:
        raise ValueError("every calibration text is blank")
    return token_batches(model, _windows(model, texts, origin, source_files))


def with_decoder_inputs(model: PreTrainedModel, batch: Batch) -> Batch:
    """An encoder-decoder's batch with the model's own answer for its decoder to read, unless it has one."""
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    has_answer = len(batch.args) > 1 or batch.kwargs.keys() & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    if not is_encoder_decoder or has_answer or not model.can_generate():
        return batch
    options = dict(max_new_tokens=DECODER_TOKENS, do_sample=False, num_beams=1, return_dict_in_generate=True)
    answer = model.generate(*batch.args, **batch.kwargs, **options)["sequences"]
    return Batch(batch.args, batch.kwargs | {"decoder_input_ids": answer})
