"""Audio files to text, through Transformers' speech recognition pipeline."""

import dataclasses
import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import transformers
from transformers import PreTrainedModel

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")


def speech_module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"speech needs the {name} package: pip install 'hf_lowbit[speech]'") from None


def audio_files(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the audio files in and under a folder."""
    path = Path(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ValueError(f"{path} does not exist")
    files = sorted(f for f in path.rglob("[!.]*") if f.suffix.lower() in AUDIO_SUFFIXES and f.is_file())
    if not files:
        raise ValueError(f"{path} holds no audio files ({', '.join(AUDIO_SUFFIXES)})")
    return files


def read_audio(path: Path | BinaryIO, sampling_rate: int) -> np.ndarray:
    """Mono float32 samples at the given rate."""
    soundfile = speech_module("soundfile")
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"cannot read {path} as audio; convert it to WAV or FLAC ({error})") from None
    if not len(channels) or not np.isfinite(channels).all():
        raise ValueError(f"{path} holds {'NaN or infinite' if len(channels) else 'no'} samples")
    samples = channels.mean(axis=1)
    return samples if rate == sampling_rate else speech_module("soxr").resample(samples, rate, sampling_rate)


@dataclasses.dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Transcript:
    file: str
    seconds: float
    text: str
    segments: list[Segment] | None

    def __str__(self) -> str:
        if self.segments is None:
            return self.text
        return "\n".join(f"[{part.start:7.2f} {part.end:7.2f}] {part.text}" for part in self.segments)


class Transcriber:
    """Transcribes clips of any length. `timestamps` is `"segment"`, `"word"` or `None`."""

    def __init__(
        self,
        model: PreTrainedModel,
        processor: Any,
        *,
        batch_size: int = 1,
        beams: int = 1,
        language: str | None = None,
        timestamps: str | None = None,
    ) -> None:
        extractor = getattr(processor, "feature_extractor", None)
        if not hasattr(extractor, "sampling_rate") or not hasattr(processor, "tokenizer"):
            raise ValueError(f"{model.name_or_path} is not a speech recognition model")
        self.pipeline = transformers.pipeline(
            "automatic-speech-recognition",
            model=model,
            tokenizer=processor.tokenizer,
            feature_extractor=processor.feature_extractor,
            device=None if hasattr(model, "hf_device_map") else model.device,
        )
        self.sampling_rate: int = processor.feature_extractor.sampling_rate
        self.window: float = getattr(extractor, "n_samples", float("inf"))
        self.batch_size, self.timestamps = batch_size, timestamps
        self.generation: dict[str, Any] = {"num_beams": beams} if model.can_generate() else {}
        self.generation |= {} if language is None else {"language": language}
        if not model.can_generate() and (beams > 1 or language is not None):
            raise ValueError(f"{model.name_or_path} has no decoder, so it takes neither beams nor a language")

    def transcribe_files(self, files: Sequence[Path]) -> Iterator[Transcript]:
        """Reads one batch at a time, so a large folder need not fit in memory."""
        for first in range(0, len(files), self.batch_size):
            batch = files[first : first + self.batch_size]
            clips = [read_audio(file, self.sampling_rate) for file in batch]
            yield from self.transcripts(batch, clips)

    def transcripts(self, names: Sequence[object], clips: Sequence[np.ndarray]) -> Iterator[Transcript]:
        for name, clip, result in zip(names, clips, self._recognize(clips), strict=True):
            seconds = len(clip) / self.sampling_rate
            segments = [_segment(chunk, seconds) for chunk in result["chunks"]] if self.timestamps else None
            yield Transcript(str(name), seconds, result["text"].strip(), segments)

    def transcribe_clips(self, clips: Sequence[np.ndarray]) -> list[str]:
        return [result["text"].strip() for result in self._recognize(clips)]

    def _recognize(self, clips: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        # Whisper steps through a long clip by its own timestamps, which a short one in its batch would pay for.
        short = [index for index, clip in enumerate(clips) if len(clip) <= self.window]
        batches = [[index] for index in range(len(clips)) if index not in short] + ([short] if short else [])
        results: dict[int, dict[str, Any]] = {}
        for batch in batches:
            stamps = "word" if self.timestamps == "word" else bool(self.timestamps) or batch is not short
            found = self.pipeline(
                [clips[index] for index in batch],
                batch_size=self.batch_size,
                return_timestamps=stamps or None,
                generate_kwargs=dict(self.generation),
            )
            results.update(zip(batch, found, strict=True))
        return [results[index] for index in range(len(clips))]


def _segment(chunk: dict[str, Any], seconds: float) -> Segment:
    start, end = chunk["timestamp"]
    # A clip that stops in mid-sentence has no last timestamp.
    return Segment(start or 0.0, seconds if end is None else end, chunk["text"].strip())
