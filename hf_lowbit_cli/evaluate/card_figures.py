"""The figures of `hf-lowbit quantize --eval`, measured on the checkpoint as a user would load it."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CTC_MAPPING, MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, PreTrainedModel

from hf_lowbit.checkpoint.publishing.card import Evaluation
from hf_lowbit.checkpoint.summary import summary
from hf_lowbit.config import LowBitConfig
from hf_lowbit.hf.pretrained import load_config, load_model
from hf_lowbit.text.files import read_text
from hf_lowbit_cli.convert.quantizing import Evaluator
from hf_lowbit_cli.evaluate.quality import Quality, text_measurement
from hf_lowbit_cli.evaluate.speech import SpeechQuality, speech_measurement


def _how_it_ran(model: PreTrainedModel) -> str:
    backends = sorted({layer.backend for layer in summary(model).layers if layer.backend})
    int8 = "cpu" in backends and model.hf_quantizer.quantization_config.run_options.int8_activations
    return (
        f"This model ran in {str(model.dtype).removeprefix('torch.')} on the {' and '.join(backends)} back end"
        f"{' with int8 activations' if int8 else ''}, and the float model in float32."
    )


def _on_text(quality: Quality, data: str) -> tuple[list[tuple[str, str, str]], str]:
    rows = [
        ("Perplexity", f"{quality.perplexity:.3f}", f"{quality.float_perplexity:.3f}"),
        ("KL divergence from the float model", f"{quality.kl_divergence:.4f}", ""),
        ("Same most likely token", f"{quality.top1_agreement:.1%}", ""),
    ]
    method = (
        f"Measured on the first {quality.windows * quality.window_tokens:,} tokens of {data}, in separate windows "
        f"of {quality.window_tokens}. The divergence is the mean over all positions, in nats."
    )
    return rows, method


def _on_speech(quality: SpeechQuality, clips: str) -> tuple[list[tuple[str, str, str]], str]:
    rows = [("Word error rate", f"{quality.word_error_rate:.2%}", f"{quality.float_word_error_rate:.2%}")]
    method = (
        f"Measured on the {quality.clips} clips of {clips} ({quality.audio_seconds:.0f} s), "
        f"decoded greedily, ignoring case and punctuation."
    )
    return rows, method


def evaluator_for(name: str, data: str, config: LowBitConfig, **options: Any) -> Evaluator:
    """Reads and checks the data now, so that a mistake in it costs no quantizing."""
    source, data_name = load_config(name, options.get("trust_remote_code", False)), Path(data).resolve().name
    if getattr(source, "quantization_config", None):
        raise ValueError(
            f"--eval compares with a float model, and {name} is quantized; use `hf-lowbit eval --float-model`"
        )
    measure: Callable[[PreTrainedModel], Any]
    describe: Callable[[Any], Any]
    if type(source) in MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING or type(source) in MODEL_FOR_CTC_MAPPING:
        if not os.path.isdir(data):
            raise ValueError(f"{name} is a speech model, so --eval takes a folder of clips and transcripts, not {data}")
        measure, describe = speech_measurement(name, data, options), functools.partial(_on_speech, clips=data_name)
    else:
        measure = text_measurement(name, data, options)
        digest = hashlib.sha256(read_text(data).encode()).hexdigest()[:12]
        describe = functools.partial(_on_text, data=f"{data_name} (SHA-256 {digest})")

    def evaluate(folder: Path) -> Evaluation:
        model = load_model(str(folder), LowBitConfig(**config.run_settings), **options)
        quality: Any = measure(model)
        rows, method = describe(quality)
        return Evaluation(rows, f"{method} {_how_it_ran(model)}", dataclasses.asdict(quality))

    return Evaluator(data_name, evaluate)
