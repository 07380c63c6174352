"""The figures of `hf-lowbit quantize --eval`, measured on the checkpoint as a user would load it."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CTC_MAPPING,
    MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    AutoProcessor,
    PreTrainedModel,
)

from hf_lowbit.checkpoint.publishing.card import Evaluation
from hf_lowbit.checkpoint.summary import summary
from hf_lowbit.config import LowBitConfig
from hf_lowbit.hf.pretrained import load_config, load_model
from hf_lowbit.text.files import read_text
from hf_lowbit_cli.convert.quantizing import Evaluator
from hf_lowbit_cli.evaluate.quality import load_computing_in_float32, measure_quality, windows_for
from hf_lowbit_cli.evaluate.references import read_references
from hf_lowbit_cli.evaluate.speech import measure_speech
from hf_lowbit_cli.evaluate.transcription import speech_module


def _how_it_ran(model: PreTrainedModel) -> str:
    backends = sorted({layer.backend for layer in summary(model).layers if layer.backend})
    int8 = "cpu" in backends and model.hf_quantizer.quantization_config.run_options.int8_activations
    return (
        f"This model ran in {str(model.dtype).removeprefix('torch.')} on the {' and '.join(backends)} back end"
        f"{' with int8 activations' if int8 else ''}, and the float model in float32."
    )


def _on_text(
    folder: Path, name: str, run: LowBitConfig, options: dict[str, Any], windows: torch.Tensor, data: str
) -> Evaluation:
    model = load_model(str(folder), run, **options)
    quality = measure_quality(model, load_computing_in_float32(name, **options), windows)
    rows = [
        ("Perplexity", f"{quality.perplexity:.3f}", f"{quality.float_perplexity:.3f}"),
        ("KL divergence from the float model", f"{quality.kl_divergence:.4f}", ""),
        ("Same most likely token", f"{quality.top1_agreement:.1%}", ""),
    ]
    method = (
        f"Measured on the first {windows.numel():,} tokens of {data}, in separate windows of {quality.window_tokens}. "
        f"The divergence is the mean over all positions, in nats. {_how_it_ran(model)}"
    )
    return Evaluation(rows, method, quality.to_dict())


def _on_speech(
    folder: Path, name: str, run: LowBitConfig, options: dict[str, Any], processor: Any, clips: str
) -> Evaluation:
    model = load_model(str(folder), run, **options)
    quality = measure_speech(model, load_model(name, None, **options, dtype=torch.float32), processor, clips)
    rows = [("Word error rate", f"{quality.word_error_rate:.2%}", f"{quality.float_word_error_rate:.2%}")]
    method = (
        f"Measured on the {quality.clips} clips of {Path(clips).resolve().name} ({quality.audio_seconds:.0f} s), "
        f"decoded greedily, ignoring case and punctuation. {_how_it_ran(model)}"
    )
    return Evaluation(rows, method, quality.to_dict())


def evaluator_for(name: str, data: str, config: LowBitConfig, **options: Any) -> Evaluator:
    """Reads and checks the data now, so that a mistake in it costs no quantizing."""
    remote = {"trust_remote_code": options.get("trust_remote_code", False)}
    source, data_name = load_config(name, **remote), Path(data).resolve().name
    if getattr(source, "quantization_config", None):
        raise ValueError(
            f"--eval compares with a float model, and {name} is quantized; use `hf-lowbit eval --float-model`"
        )
    shared: dict[str, Any] = {"name": name, "run": LowBitConfig(**config.run_settings), "options": options}
    if type(source) in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING or type(source) in MODEL_FOR_CTC_MAPPING:
        if not os.path.isdir(data):
            raise ValueError(f"{name} is a speech model, so --eval takes a folder of clips and transcripts, not {data}")
        read_references(data)
        speech_module("jiwer")
        processor = AutoProcessor.from_pretrained(name, **remote)
        return Evaluator(data_name, functools.partial(_on_speech, **shared, processor=processor, clips=data))
    windows = windows_for(name, data, **remote)
    described = f"{data_name} (SHA-256 {hashlib.sha256(read_text(data).encode()).hexdigest()[:12]})"
    return Evaluator(data_name, functools.partial(_on_text, **shared, windows=windows, data=described))
