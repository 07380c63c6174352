"""A speech recognition model's word error rate, speed and size beside the float model's."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor, PreTrainedModel
from transformers.models.whisper.english_normalizer import BasicTextNormalizer
from transformers.utils import logging

from hf_lowbit.hf.pretrained import load_model
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli.evaluate.references import read_references
from hf_lowbit_cli.evaluate.transcription import Transcriber, read_audio, speech_module


@dataclasses.dataclass(frozen=True)
class SpeechQuality:
    word_error_rate: float
    float_word_error_rate: float
    real_time_factor: float
    """Seconds of work for each second of audio."""
    float_real_time_factor: float
    bytes: int
    """Of the weights in memory."""
    float_bytes: int
    clips: int
    audio_seconds: float
    batch_size: int
    beams: int

    def __str__(self) -> str:
        return (
            f"word error rate   {self.word_error_rate:.2%} (float: {self.float_word_error_rate:.2%})\n"
            f"real-time factor  {self.real_time_factor:.3f} (float: {self.float_real_time_factor:.3f})\n"
            f"memory            {format_size(self.bytes)} (float: {format_size(self.float_bytes)})\n"
            f"on {self.clips} clips, {self.audio_seconds:.0f} s; batch size {self.batch_size}, beams {self.beams}"
        )


def word_error_rate(references: Sequence[str], transcripts: Sequence[str], tokenizer: Any) -> float:
    """Over all words, ignoring case and punctuation. Whisper's tokenizer also evens out English spelling."""
    is_english = all(letter.isascii() for text in references for letter in text if letter.isalpha())
    has_spellings = getattr(tokenizer, "english_spelling_normalizer", None) is not None
    normalize = tokenizer.normalize if is_english and has_spellings else BasicTextNormalizer()
    said, heard = ([normalize(text).strip() for text in texts] for texts in (references, transcripts))
    if not any(said):
        raise ValueError("the transcripts hold no words")
    return float(speech_module("jiwer").wer(said, heard))


def measure_speech(
    model: PreTrainedModel,
    float_model: PreTrainedModel,
    processor: Any,
    folder: str | Path,
    *,
    batch_size: int = 1,
    beams: int = 1,
    language: str | None = None,
) -> SpeechQuality:
    """The two models take each batch in turn, so a busy machine slows both alike."""
    references = read_references(folder)
    files, texts = list(references), list(references.values())
    word_error_rate(texts, texts, getattr(processor, "tokenizer", None))  # fails now, not after the work
    models = [model, float_model]
    transcribers = [Transcriber(m, processor, batch_size=batch_size, beams=beams, language=language) for m in models]
    rate = transcribers[0].sampling_rate
    heard: list[list[str]] = [[], []]
    seconds, audio_seconds = [0.0, 0.0], 0.0
    for first in logging.tqdm(range(0, len(files), batch_size), desc="Transcribing"):
        clips = [read_audio(file, rate) for file in files[first : first + batch_size]]
        audio_seconds += sum(map(len, clips)) / rate
        for index, transcriber in enumerate(transcribers):
            if not first:
                transcriber.transcribe_clips([clips[0][:rate]])  # warms up
            start = time.perf_counter()
            heard[index] += transcriber.transcribe_clips(clips)
            seconds[index] += time.perf_counter() - start
    return SpeechQuality(
        word_error_rate=word_error_rate(texts, heard[0], processor.tokenizer),
        float_word_error_rate=word_error_rate(texts, heard[1], processor.tokenizer),
        real_time_factor=seconds[0] / audio_seconds,
        float_real_time_factor=seconds[1] / audio_seconds,
        bytes=model.get_memory_footprint(),
        float_bytes=float_model.get_memory_footprint(),
        clips=len(files),
        audio_seconds=audio_seconds,
        batch_size=batch_size,
        beams=beams,
    )


def speech_measurement(
    name: str, folder: str, options: dict[str, Any], **decoding: Any
) -> Callable[[PreTrainedModel], SpeechQuality]:
    """Compares a model with the float one called `name`. A mistake in the transcripts shows now, before any loading."""
    read_references(folder)
    speech_module("jiwer")
    processor = AutoProcessor.from_pretrained(name, trust_remote_code=options.get("trust_remote_code", False))
    load_float = functools.partial(load_model, name, None, **options, dtype=torch.float32)
    return lambda model: measure_speech(model, load_float(), processor, folder, **decoding)
