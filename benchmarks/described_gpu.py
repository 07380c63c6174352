"""Runs the GPU back end's launch code with no GPU. Kernels are compiled for a described one, and never started.

Triton's interpreter must be off.
"""

import re
import subprocess
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (70, 75, 80, 86, 89, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


launches: list[tuple[CompiledKernel, tuple[int, ...]]] = []
"""The kernel and grid of each launch."""


def pretend(target: str) -> None:
    """Gives Triton a driver whose launcher, the last call before the GPU's own driver, only takes notes."""
    kernels = {}

    def launcher(source: object, metadata: types.SimpleNamespace) -> Callable[..., None]:
        return lambda *arguments: launches.append((kernels[metadata.hash], arguments[:3]))

    def note(module: object, function: object, name: str, files: dict[str, str], key: str, *rest: object) -> None:
        kernels[key] = CompiledKernel(types.SimpleNamespace(), files, key)

    utilities = types.SimpleNamespace(
        load_binary=lambda *arguments: (1, 1, *resources([*kernels.values()][-1]), 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
    )
    driver = types.SimpleNamespace(
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
        launcher_cls=launcher,
        utils=utilities,
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_start_hook = note


def cuobjdump(kernel: CompiledKernel, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, cubin], text=True, stderr=subprocess.PIPE
        )


def resources(kernel: CompiledKernel) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""
    if "amdgcn" in kernel.asm:
        text, names = kernel.asm["amdgcn"], (r"\.vgpr_count", r"\.private_segment_fixed_size")
    else:
        text, names = cuobjdump(kernel, "-res-usage"), ("REG", "STACK")
    registers, spilled = (int(re.findall(rf"{name}:\s*(\d+)", text)[0]) for name in names)
    return registers, spilled


def inner_loop(kernel: CompiledKernel) -> list[str]:
    """The operations of the longest loop of the machine code, or all of them where there is none."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)([^;]*);", cuobjdump(kernel, "-sass"))
    spans = [
        (int(target[1], 16), int(address, 16))
        for address, operation, operands in lines
        if operation == "BRA" and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    first, last = max(spans, key=lambda span: span[1] - span[0])
    return [name for at, name, _ in lines if name != "NOP" and (first >= last or first <= int(at, 16) <= last)]


def loop_instructions(kernel: CompiledKernel) -> int:
    """What all threads of a program together run in one turn of the inner loop."""
    return len(inner_loop(kernel)) * 32 * kernel.metadata.num_warps
