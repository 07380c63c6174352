"""Transcribe audio files with a speech model such as Whisper."""

import argparse
import json

from transformers import AutoProcessor

from hf_lowbit.cli import options
from hf_lowbit.evaluate.transcription import Transcriber, audio_files
from hf_lowbit.interop.pretrained import load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("audio", metavar="AUDIO", nargs="+", help="audio files of any length, or folders of them")
    parser.add_argument("--batch-size", type=options.positive_integer, default=1, help="clips at a time (default: 1)")
    parser.add_argument("--beams", type=options.positive_integer, default=1, help="(default: 1)")
    parser.add_argument("--language", help="such as en or french (default: detected, which takes longer)")
    parser.add_argument("--timestamps", nargs="?", const="segment", choices=["segment", "word"], help="print times")
    options.add_json_argument(parser)


def run(args: argparse.Namespace) -> None:
    files = [file for path in args.audio for file in audio_files(path)]
    model = load_model(args.model, options.config_from(args), **options.loading_options(args))
    processor = AutoProcessor.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    transcripts = Transcriber(
        model,
        processor,
        batch_size=args.batch_size,
        beams=args.beams,
        language=args.language,
        timestamps=args.timestamps,
    ).transcribe_files(files)
    if args.json:
        print(json.dumps([transcript.to_dict() for transcript in transcripts], indent=2, ensure_ascii=False))
        return
    for transcript in transcripts:
        print(f"{transcript.file}:\n{transcript}" if len(files) > 1 else transcript, flush=True)
