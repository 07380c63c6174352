"""Builds each BitBLAS operator once, and keeps it on disk for every later process."""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock
from huggingface_hub.utils import tqdm

from hf_lowbit.backends import gpus
from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.bitblas.layout import Shape

BUILDER = Path(__file__).with_name("builder.py")
LIBRARIES = ("one_row.so", "rows.so")
CHECKSUM, FAILURE_LOG = "checksum", "failure.log"
TUNING_CANDIDATES = 10
BUILD_SECONDS, TUNING_SECONDS = 900, 3600
PARALLEL_BUILDS = 8


@functools.cache
def _toolchain(nvcc: str | None) -> str:
    """Changes with anything that changes the libraries."""
    compiler = subprocess.run([str(nvcc), "--version"], capture_output=True, check=False).stdout
    parts = importlib.metadata.version("bitblas").encode(), compiler, BUILDER.read_bytes()
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:12]


class Job(NamedTuple):
    """One operator."""

    shape: Shape
    architecture: str
    device_index: int = 0

    @classmethod
    def on(cls, shape: Shape, device: torch.device) -> "Job":
        return cls(shape, gpus.gpu_of(device).architecture, device.index or 0)

    def name(self, tuned: bool) -> str:
        bits, group_size, out_features, in_features = self.shape
        return f"{out_features}x{in_features}-{bits}bit-group{group_size}{'-tuned' * tuned}"


def root() -> Path:
    return gpus.cache_folder() / "bitblas"


def folder_of(job: Job, tuned: bool = False) -> Path:
    """Where this machine's BitBLAS and nvcc build it."""
    return root() / f"{job.architecture}-{_toolchain(gpus.find_nvcc())}" / job.name(tuned)


def has_operators(architecture: str) -> bool:
    return any(root().glob(f"{architecture}-*/*/{CHECKSUM}"))


def find(job: Job, tuned: bool = False) -> Path | None:
    """The newest build of an operator, whichever toolchain or machine made it. A tuned one comes first."""
    built = filter(is_built, root().glob(f"{job.architecture}-*/{job.name(tuned=True)}"))
    if not (found := list(built)) and not tuned:
        found = list(filter(is_built, root().glob(f"{job.architecture}-*/{job.name(tuned=False)}")))
    return max(found, key=lambda folder: (folder / CHECKSUM).stat().st_mtime, default=None)


def _checksum(folder: Path) -> str:
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in LIBRARIES)).hexdigest()


def is_built(folder: Path) -> bool:
    """Loading a truncated library would crash the process, so a damaged one counts as absent."""
    try:
        return (folder / CHECKSUM).read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _environment(index: int, scratch: str) -> dict[str, str]:
    path = os.pathsep.join([os.path.dirname(gpus.find_nvcc() or ""), os.environ.get("PATH", "")])
    # BitBLAS asks about, and tunes on, whichever GPU comes first.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    only = visible.split(",")[index] if visible else str(index)
    return os.environ | {"PATH": path, "TMPDIR": scratch, "CUDA_VISIBLE_DEVICES": only}


def _run_builder(job: Job, tuned: bool, folder: Path) -> None:
    request = {"shape": job.shape, "architecture": job.architecture, "candidates": TUNING_CANDIDATES * tuned}
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, FAILURE_LOG), "w") as log:
        try:
            status = subprocess.run(
                [sys.executable, "-P", str(BUILDER), json.dumps(request)],
                cwd=scratch,
                env=_environment(job.device_index, scratch),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                timeout=TUNING_SECONDS if tuned else BUILD_SECONDS,
            ).returncode
        except subprocess.TimeoutExpired:
            status = None
        if status in (-signal.SIGINT, -signal.SIGTERM):
            raise InterruptedError("the build was interrupted")  # no verdict on BitBLAS, so nothing is kept
        if status is None or status < 0:
            ending = "took too long" if status is None else f"was ended by signal {-status}"
            print(f"\nthe builder {ending}", file=log, flush=True)
        # A new folder, so that a process that has the old libraries open keeps them.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for made in [Path(log.name)] if status != 0 else [Path(scratch, name) for name in LIBRARIES]:
            shutil.copy(made, folder)
            if made.with_suffix(".cu").exists():
                shutil.copy(made.with_suffix(".cu"), folder)
    if status == 0:
        (folder / CHECKSUM).write_text(_checksum(folder))


def _build(job: Job, tuned: bool, retry: bool) -> None:
    folder = folder_of(job, tuned)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not is_built(folder) and (retry or not (folder / FAILURE_LOG).exists()):
            _run_builder(job, tuned, folder)


def build(wanted: Iterable[Job], *, tuned: bool = False, retry: bool = False) -> None:
    """Builds the operators that are not on disk. A failure is kept there too, and tried again only on request."""
    folders = {folder_of(job, tuned): job for job in wanted if find(job, tuned) is None}
    missing = [job for folder, job in folders.items() if retry or not (folder / FAILURE_LOG).exists()]
    if not missing:
        return
    # Tuning times kernels, so it must have the GPU to itself.
    pool = ThreadPoolExecutor(1 if tuned else min(PARALLEL_BUILDS, torch.get_num_threads()))
    try:
        jobs = [pool.submit(_build, job, tuned, retry) for job in missing]
        title = f"{'Tuning' if tuned else 'Building'} BitBLAS operators (once)"
        for job in tqdm(as_completed(jobs), desc=title, total=len(jobs)):
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)


def require(folder: Path) -> Path:
    """Returns the folder of a built operator, or raises `BackendFailure` with what stopped its build."""
    if is_built(folder):
        return folder
    log = folder / FAILURE_LOG
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines() if line.strip()] or ["no output"]
    first_errors = [line for line in lines[:-1] if "error:" in line or "nvcc fatal" in line][:1]
    reason = "; ".join(line[-300:] for line in [*first_errors, lines[-1]])
    raise BackendFailure(f"its operator did not build ({reason}). See {log}, and delete it to try again")


def libraries_of(job: Job, tuned: bool = False) -> Path:
    """The folder of an operator, which is built if need be."""
    build([job], tuned=tuned, retry=tuned)
    return find(job, tuned) or require(folder_of(job, tuned))
