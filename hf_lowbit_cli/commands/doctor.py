"""Show this machine's profile and which back ends work on it."""

import argparse
import json
import platform
from importlib import metadata

from hf_lowbit import backends
from hf_lowbit.backends import native
from hf_lowbit.planning.machine.hardware import this_machine


def run(args: argparse.Namespace) -> None:
    versions = {package: metadata.version(package) for package in ("hf_lowbit", "torch", "transformers")}
    versions["python"] = platform.python_version()
    machine, active, diagnoses = this_machine(), native.active_instruction_set(), backends.diagnose()
    if args.json:
        report = {
            "versions": versions,
            "hardware": machine.to_dict(),
            "cpu_kernels": native.instruction_sets(),
            "active_cpu_kernels": active,
            "backends": [
                {"name": name, "works": problem is None, "problem": problem, "remedy": remedy}
                for name, problem, remedy in diagnoses
            ],
        }
        return print(json.dumps(report, indent=2))
    print(f"Versions  {', '.join(f'{name} {version}' for name, version in versions.items())}")
    print(f"Machine   {machine}\n\nBack ends, fastest first")
    for name, problem, remedy in diagnoses:
        kernels = f", on its {active} kernels" if name == "cpu" else ""
        print(f"  {name:<10} {f'works{kernels}' if problem is None else f'cannot run: {problem}'}")
        if remedy:
            print(f"  {'':<10} remedy: {remedy}")
