"""`hf-lowbit run`: starts another program with the plugin registered."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

STARTUP = Path(__file__).absolute().with_name("startup")


def _prepend(variable: str, folder: str) -> None:
    listed = os.environ.get(variable, "")
    if folder not in listed.split(os.pathsep):
        os.environ[variable] = os.pathsep.join(filter(None, [folder, listed]))


def launch(words: list[str]) -> int:
    program, *arguments = words[words[:1] == ["--"] :] or [""]
    if not program:
        raise ValueError("name the program to run, as in: hf-lowbit run lm_eval --model hf ...")
    # Every Python that it starts, at any depth, will import hf_lowbit along with Transformers.
    _prepend("PYTHONPATH", str(STARTUP))
    # So that `python` is ours even where the environment was not activated.
    _prepend("PATH", sysconfig.get_path("scripts"))
    if program.endswith(".py") and os.path.isfile(program):
        program, arguments = sys.executable, [program, *arguments]
    if (path := shutil.which(program)) is None:
        raise ValueError(f"there is no program {program}")
    if sys.platform == "win32":  # where exec would return to the shell at once
        return subprocess.call([path, *arguments])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(path, [path, *arguments])
