"""faster-whisper in int8, for `whisper.py`. It runs in an environment of its own: `pip install faster-whisper`.

Reads the path of a `.npy` clip a line, and answers each with a line of JSON.
"""

import json
import subprocess
import sys
import tempfile
import time

import faster_whisper
import numpy as np


def main(name, threads, *main_environment):
    answers, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory() as folder:
        convert(name, folder, main_environment)
        model = faster_whisper.WhisperModel(folder, device="cpu", compute_type="int8", cpu_threads=int(threads))
    for line in sys.stdin:
        clip, start = np.load(line.strip()), time.perf_counter()
        segments, _ = model.transcribe(clip, language="en", beam_size=1, temperature=0, without_timestamps=True)
        text = "".join(segment.text for segment in segments)
        print(json.dumps([text, time.perf_counter() - start]), file=answers, flush=True)


def convert(name, folder, main_environment):
    """In a child that borrows torch and Transformers, so that neither is loaded while timing."""
    script = (
        "import sys; sys.path[:0] = sys.argv[3:]; from ctranslate2.converters import TransformersConverter; "
        "TransformersConverter(sys.argv[1], copy_files=['tokenizer.json']).convert(sys.argv[2], force=True)"
    )
    command = [sys.executable, "-c", script, name, folder, *main_environment]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
