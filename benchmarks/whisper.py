"""Word error rate, bytes and speed of a Whisper model on a folder of English clips. The contenders take turns.

python benchmarks/whisper.py openai/whisper-small FOLDER --clips 10 --peer-python peer/bin/python
"""

import argparse
import contextlib
import json
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from hf_lowbit import LowBitConfig
from hf_lowbit_cli.evaluate.references import read_references
from hf_lowbit_cli.evaluate.speech import word_error_rate
from hf_lowbit_cli.evaluate.transcription import Transcriber, read_audio

CONTENDERS = {
    "float32": {"dtype": torch.float32},
    "bfloat16": {"dtype": torch.bfloat16},
    "8": {"quantization_config": LowBitConfig(8)},
    "4": {"quantization_config": LowBitConfig(4)},
    "8-weight-only": {"quantization_config": LowBitConfig(8, int8_activations=False)},
    "8-in-float32": {"quantization_config": LowBitConfig(8, compute_dtype="float32")},
}


def timed(transcriber):
    def run(clips):
        start = time.perf_counter()
        return transcriber.transcribe_clips(clips), time.perf_counter() - start

    return run


@contextlib.contextmanager
def peer(python, name):
    script = Path(__file__).with_name("whisper_peer.py")
    command = [python, "-P", script, name, str(torch.get_num_threads()), sysconfig.get_path("purelib")]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process,
    ):

        def run(clips):
            np.save(path := Path(folder, "clip.npy"), *clips)
            print(path, file=process.stdin, flush=True)
            text, seconds = json.loads(process.stdout.readline())
            return [text], seconds

        yield run


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["8", "4"], help="beside float32")
    parser.add_argument("--clips", type=int, help="take this many, evenly spread (default: all)")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--peer-python", help="a Python that has faster-whisper")
    args = parser.parse_args()
    if args.peer_python and (args.batch_size, args.beams) != (1, 1):
        parser.error("the peer takes one clip and one beam")
    return args


def main(args):
    transformers.logging.set_verbosity_error()
    references = list(read_references(args.folder).items())
    count = min(args.clips or len(references), len(references))
    files, said = zip(*(references[index * len(references) // count] for index in range(count)), strict=True)
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    rate = processor.feature_extractor.sampling_rate
    clips = [read_audio(file, rate) for file in files]

    runners, sizes = {}, {}
    for name in ["float32", *args.contenders]:
        model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(args.model, **CONTENDERS[name])
        sizes[name] = model.get_memory_footprint()
        runners[name] = timed(
            Transcriber(model, processor, batch_size=args.batch_size, beams=args.beams, language="en")
        )
    with contextlib.ExitStack() as stack:
        if args.peer_python:
            runners["faster-whisper"] = stack.enter_context(peer(args.peer_python, args.model))
        heard, seconds = {name: [] for name in runners}, dict.fromkeys(runners, 0.0)
        for run in runners.values():
            run([min(clips, key=len)])  # warms up
        for first in range(0, count, args.batch_size):
            for name, run in runners.items():
                texts, taken = run(clips[first : first + args.batch_size])
                heard[name] += texts
                seconds[name] += taken

    audio = sum(map(len, clips)) / rate
    print(f"{args.model}: {count} clips, {audio:.0f} s, batch size {args.batch_size}, beams {args.beams}")
    for name in runners:
        errors = word_error_rate(said, heard[name], processor.tokenizer)
        share = f"{sizes[name] / sizes['float32']:.3f}" if name in sizes else "     "
        speed = seconds["float32"] / seconds[name]
        print(f"{name:15} WER {errors:6.2%}  bytes {share}  real-time factor {seconds[name] / audio:.3f}  {speed:.2f}x")


if __name__ == "__main__":
    main(arguments())
