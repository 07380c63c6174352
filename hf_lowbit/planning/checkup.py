"""What `hf-lowbit doctor` reports."""

import dataclasses
import platform
from importlib import metadata
from typing import Any

from hf_lowbit import backends
from hf_lowbit.backends import native
from hf_lowbit.planning.machine.hardware import Hardware, this_machine


@dataclasses.dataclass(frozen=True)
class Checkup:
    versions: dict[str, str]
    hardware: Hardware
    cpu_kernels: list[str]
    """Fastest first."""
    active_cpu_kernels: str | None
    backends: list[tuple[str, str | None, str | None]]
    """The name, and for one that cannot run, the problem and its remedy."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "versions": self.versions,
            "hardware": self.hardware.to_dict(),
            "cpu_kernels": self.cpu_kernels,
            "active_cpu_kernels": self.active_cpu_kernels,
            "backends": [
                {"name": name, "works": problem is None, "problem": problem, "remedy": remedy}
                for name, problem, remedy in self.backends
            ],
        }

    def __str__(self) -> str:
        lines = [
            f"Versions  {', '.join(f'{name} {version}' for name, version in self.versions.items())}",
            f"Machine   {self.hardware}",
            "",
            "Back ends, fastest first",
        ]
        for name, problem, remedy in self.backends:
            kernels = f", on its {self.active_cpu_kernels} kernels" if name == "cpu" else ""
            lines.append(f"  {name:<10} {f'works{kernels}' if problem is None else f'cannot run: {problem}'}")
            lines += [f"  {'':<10} remedy: {remedy}"] if remedy else []
        return "\n".join(lines)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def check_this_machine() -> Checkup:
    versions = {package: _version(package) for package in ("hf_lowbit", "torch", "transformers")}
    versions["python"] = platform.python_version()
    kernels = native.instruction_sets(), native.active_instruction_set()
    return Checkup(versions, this_machine(), *kernels, backends.diagnose())
