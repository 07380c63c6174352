import importlib
import os
from types import SimpleNamespace

import psutil
import pytest
import torch

import hf_lowbit
from hf_lowbit.backends import gpus
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.planning.machine import containers, hardware

MIB = 2**20


@pytest.fixture
def control_group(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(containers, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(containers, "MOUNT", tmp_path)

    return make


def test_the_tightest_limit_of_version_2_counts_and_cached_files_do_not(control_group):
    control_group(
        "0::/pod/job",
        {
            "pod/job/memory.max": "max",
            "pod/job/cpu.max": "max 100000",
            "pod/memory.max": 100 * MIB,
            "pod/memory.current": 90 * MIB,
            "pod/memory.stat": f"anon {30 * MIB}\nactive_file {20 * MIB}\ninactive_file {40 * MIB}",
            "pod/cpu.max": "50000 100000",
        },
    )
    machine = hardware.this_machine([])
    assert (machine.memory, machine.cores, hardware.swap_room()) == (70 * MIB, 1, 0)


def test_a_version_1_container_sees_its_group_at_the_top(control_group):
    control_group(
        "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
        {
            "memory/memory.limit_in_bytes": 64 * MIB,
            "memory/memory.usage_in_bytes": 24 * MIB,
            "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {4 * MIB}",
            "cpu/cpu.cfs_quota_us": 250000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    )
    assert (containers.memory_left(), containers.core_quota()) == (44 * MIB, 3)


def test_no_limit_in_either_spelling(control_group):
    files = {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    control_group("5:memory:/\n3:cpu:/\n0::/", files | {"memory.max": "max"})
    assert (containers.memory_left(), containers.core_quota()) == (None, None)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no processor affinity")
def test_affinity_limits_the_cores():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert hardware.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_gpu_is_read_from_torch_with_its_cached_memory_as_free(monkeypatch):
    t4 = SimpleNamespace(name="Tesla T4", major=7, minor=5, memory_clock_rate=5_001_000, memory_bus_width=256)
    vars(t4).update(total_memory=1500, multi_processor_count=40)
    monkeypatch.setattr(gpus, "describe", gpus.describe.__wrapped__)
    answers = {"is_available": True, "device_count": 2, "get_device_properties": t4, "mem_get_info": (900, 1500)}
    for name, answer in (answers | {"memory_reserved": 300, "memory_allocated": 200}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert hardware.this_machine().gpus == (Gpu("Tesla T4", 1000, 7.5, 320_064_000_000, 40),) * 2
    assert hardware.gpus_used("auto") == [0, 1]
    assert hardware.gpus_used({"a": 1, "b": "cpu", "c": "disk", "d": torch.device("cuda:1")}) == [1]
    assert hardware.gpus_used(None) == []
    with pytest.raises(ValueError, match="cuda:2, and torch finds 2 GPUs"):
        hardware.gpus_used({"": "cuda:2"})


@pytest.mark.parametrize(
    ("quota", "count", "variable", "expected"),
    [("200000", 64, "", 2), ("max", 64, "", 64), ("200000", 64, "64", 64), ("200000", 6, "", 6)],
    ids=["quota", "no quota", "chosen by a variable", "chosen by a call"],
)
def test_importing_keeps_threads_to_a_quota_unless_chosen(control_group, monkeypatch, quota, count, variable, expected):
    control_group("0::/", {"cpu.max": f"{quota} 100000"})
    counts = [count]
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 128 if logical else 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    importlib.reload(hf_lowbit)
    assert counts[-1] == expected
