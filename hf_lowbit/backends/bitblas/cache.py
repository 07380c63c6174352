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

import torch
from filelock import FileLock
from huggingface_hub.utils import tqdm

from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.bitblas.layout import Shape
from hf_lowbit.backends.triton.backend import gpu_of
from hf_lowbit.machine import gpus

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


def _architecture(device: torch.device) -> str:
    return gpu_of(device).architecture


def folder_of(shape: Shape, device: torch.device, tuned: bool = False) -> Path:
    name = f"{shape.out_features}x{shape.in_features}-{shape.bits}bit-group{shape.group_size}{'-tuned' * tuned}"
    return gpus.cache_folder() / "bitblas" / f"{_architecture(device)}-{_toolchain(gpus.find_nvcc())}" / name


def _checksum(folder: Path) -> str:
    return hashlib.sha256(b"".join((folder / name).read_bytes() for name in LIBRARIES)).hexdigest()


def is_built(folder: Path) -> bool:
    """Loading a truncated library would crash the process, so a damaged one counts as absent."""
    try:
        return (folder / CHECKSUM).read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _environment(device: torch.device, scratch: str) -> dict[str, str]:
    path = os.pathsep.join([os.path.dirname(gpus.find_nvcc() or ""), os.environ.get("PATH", "")])
    # BitBLAS asks about, and tunes on, whichever GPU comes first.
    index, visible = device.index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    only = visible.split(",")[index] if visible else str(index)
    return os.environ | {"PATH": path, "TMPDIR": scratch, "CUDA_VISIBLE_DEVICES": only}


def _run_builder(shape: Shape, device: torch.device, tuned: bool, folder: Path) -> None:
    request = {"shape": shape, "architecture": _architecture(device), "candidates": TUNING_CANDIDATES * tuned}
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, FAILURE_LOG), "w") as log:
        try:
            status = subprocess.run(
                [sys.executable, "-P", str(BUILDER), json.dumps(request)],
                cwd=scratch,
                env=_environment(device, scratch),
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


def _build(shape: Shape, device: torch.device, tuned: bool, retry: bool) -> None:
    folder = folder_of(shape, device, tuned)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not is_built(folder) and (retry or not (folder / FAILURE_LOG).exists()):
            _run_builder(shape, device, tuned, folder)


def build(wanted: Iterable[tuple[Shape, torch.device]], *, tuned: bool = False, retry: bool = False) -> None:
    """Builds the operators that are not on disk. A failure is kept there too, and tried again only on request."""
    folders = {folder_of(shape, device, tuned): (shape, device) for shape, device in wanted}
    missing = [job for at, job in folders.items() if not is_built(at) and (retry or not (at / FAILURE_LOG).exists())]
    if not missing:
        return
    # Tuning times kernels, so it must have the GPU to itself.
    pool = ThreadPoolExecutor(1 if tuned else min(PARALLEL_BUILDS, os.cpu_count() or 1))
    try:
        jobs = [pool.submit(_build, shape, device, tuned, retry) for shape, device in missing]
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


def libraries_of(shape: Shape, device: torch.device) -> Path:
    """The folder of the tuned operator if there is one, or else of the plain one, which is built if need be."""
    if is_built(tuned := folder_of(shape, device, tuned=True)):
        return tuned
    build([(shape, device)])
    return require(folder_of(shape, device))
