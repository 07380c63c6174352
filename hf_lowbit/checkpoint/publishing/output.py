"""Writes a folder beside its place and renames it in, so that it is never seen half written."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from hf_lowbit.checkpoint import notice
from hf_lowbit.checkpoint.publishing import contents, existing_files

AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux
RENAME_SWAP = 2  # macOS
CHECKSUM = "<!-- hf_lowbit: exported weights, sha256="


def export_checksum(folder: Path) -> str:
    """A comment for an export's card, which proves later that the weights beside it are still the exported ones."""
    digest = hashlib.sha256()
    for name in existing_files.foreign_weights(folder):
        with open(folder / name, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"{CHECKSUM}{digest.hexdigest()} -->"


def _is_export(folder: Path) -> bool:
    card = (folder / contents.CARD).read_bytes() if (folder / contents.CARD).is_file() else b""
    return CHECKSUM.encode() in card and export_checksum(folder).encode() in card


def _refuse_unsafe(out: Path, source: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise ValueError(f"{out} is a file, and the output is a folder")
    # A folder of links, as in the Hub's cache, keeps its bytes elsewhere.
    inputs = [source.resolve(), *(path.resolve() for path in source.iterdir() if path.is_file())]
    if any(out.samefile(folder) for path in inputs for folder in (path, *path.parents)):
        raise ValueError(f"{out} holds the input, which is never overwritten; choose another folder")
    if Path.cwd().is_relative_to(out) or os.path.ismount(out):
        raise ValueError(f"{out} is the working directory or a mount point, so it cannot be replaced; name a subfolder")
    existing_files.refuse_adapter(out)
    if not _is_export(out):
        existing_files.refuse_foreign_weights(out)
    if any(out.iterdir()) and not overwrite:
        raise ValueError(f"{out} exists already; pass --overwrite to replace the checkpoint in it")
    if variants := contents.other_weight_files(os.listdir(out), None):
        raise ValueError(f"{out} also holds {variants[0]}, which needs the config.json there; choose another folder")
    if not (out / contents.CONFIG).exists() and any(path.is_dir() for path in out.glob("[!.]*")):
        raise ValueError(f"{out} holds other folders and no checkpoint; name a new folder inside it")


def link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def limit_mode(path: Path, like: Path) -> None:
    """Lets no one else at a new file or folder who was kept from the one that it copies or replaces."""
    if like.exists():
        path.chmod(path.stat().st_mode & (like.stat().st_mode | 0o700))


def _keep_other_files(old: Path, new: Path) -> None:
    """Whatever else the user keeps beside a checkpoint, such as notes or `.git`, stays beside the new one."""
    written = contents.list_files(new)
    stale = set(contents.stale_pipeline(contents.list_files(old), written))
    for name in written:
        limit_mode(new / name, old / name)

    def replaced(folder: str, names: list[str]) -> list[str]:
        paths = {name: Path(folder, name).relative_to(old).as_posix() for name in names}
        return [
            name
            for name, path in paths.items()
            if contents.is_checkpoint_file(path) or path in stale or (new / path).is_file()
        ]

    shutil.copytree(old, new, symlinks=True, ignore=replaced, copy_function=link, dirs_exist_ok=True)


def _flush(path: Path) -> None:
    # A full disk may be reported only now, and a rename can reach the disk before the data does.
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def seal(folder: Path) -> None:
    """Readies newly written files to be renamed into place."""
    for name in contents.list_files(folder):
        # safetensors writes for the owner alone, and a server often runs as someone else.
        if "/" not in name and name.endswith((".safetensors", notice.FILE)):
            (folder / name).chmod(folder.stat().st_mode & 0o666)
        _flush(folder / name)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, and says whether the system could."""
    if sys.platform == "win32":
        return False
    library, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return library.renameat2(AT_FDCWD, one, AT_FDCWD, other, RENAME_EXCHANGE) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(one, other, RENAME_SWAP) == 0


def _clear(work: Path, out: Path) -> None:
    """Removes what this run or a killed one left. One that stopped between its two renames is undone."""
    if (work / "old").exists() and not out.exists():
        (work / "old").rename(out)
    if (work / "old").exists():
        (work / "old").rename(work / "discarded")
    for name in ("new", "discarded"):
        (work / name / contents.CONFIG).unlink(missing_ok=True)
        shutil.rmtree(work / name, ignore_errors=True)


@contextlib.contextmanager
def locked(work: Path, out: Path) -> Iterator[None]:
    """Makes the folder `work`, for this process alone, and removes it again if it is left empty."""
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(work / "lock").acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another process is writing {out}") from None
    except OSError as error:
        raise OSError(f"cannot write in {work.parent}: {error.strerror}") from error
    try:
        with lock:
            yield
    finally:
        with contextlib.suppress(OSError):
            (work / "lock").unlink(missing_ok=True)
            work.rmdir()


@contextlib.contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    work = out.with_name(f".{out.name}.partial")
    with locked(work, out):
        _clear(work, out)
        try:
            yield work
        finally:
            _clear(work, out)


class WriteError(OSError):
    """A staged write failed, and its cause says why."""


@contextlib.contextmanager
def writing(out: str | os.PathLike[str]) -> Iterator[None]:
    """Around the writes to a staged folder: an error names the output, and says that it is unharmed."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = error.__cause__ if isinstance(error, WriteError) else error
        raise WriteError(f"cannot write {out}, so it was left as it was: {cause}") from cause


@contextlib.contextmanager
def staged_folder(out: str | os.PathLike[str], source: Path, *, overwrite: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `out` if the block ends without an error."""
    out = Path(out).resolve()
    _refuse_unsafe(out, source, overwrite)
    with _workspace(out) as work:
        _refuse_unsafe(out, source, overwrite)  # a killed run's old output may just have come back
        new = work / "new"
        new.mkdir()
        yield new
        _refuse_unsafe(out, source, overwrite)  # the block may have taken hours
        with writing(out):
            seal(new)
            if not out.exists():
                new.rename(out)
                return
            _keep_other_files(out, new)
            if not _exchange(new, out):
                out.rename(work / "old")
                new.rename(out)


def replace_text(path: Path, text: str) -> None:
    """Writes one file in one step."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        limit_mode(partial, path)
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
