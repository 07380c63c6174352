"""Which back end a described device gets, and which kernel each row count."""

import json
import subprocess
import sys

import pytest
import torch

from hf_lowbit import backends
from hf_lowbit.backends import dispatch
from hf_lowbit.backends.dispatch import Dispatch
from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.backends.reference import ReferenceBackend
from hf_lowbit.formats import PackedWeight
from hf_lowbit.formats.scheme import WIDTHS, Scheme

CUDA = torch.device("cuda", 0)
LAYER = Scheme.for_shape((4096, 4096), 4)
A100, T4 = Gpu("A100", 0, 8.0), Gpu("T4", 0, 7.5)
WITH_BITBLAS = [(7, 0), (7, 5), (8, 0), (8, 6), (8, 9)]
NEWER = [(9, 0), (10, 0), (12, 0)]


def routes(scheme, gpu, dtype, with_bitblas):
    weight = PackedWeight.empty(scheme, "meta")
    return backends.named("bitblas").routes(weight._replace(layout="bitblas") if with_bitblas else weight, gpu, dtype)


def dispatch_for(*layer):
    return dispatch.dispatch_for(*layer[:3], routes(*layer))


def record(scheme, gpu, dtype, with_bitblas, measured):
    dispatch.record(scheme, gpu, dtype, routes(scheme, gpu, dtype, with_bitblas), measured)


def chosen(scheme=LAYER, dtype=torch.float16, requested="auto"):
    backend, reason = backends.choose(scheme, CUDA, dtype, requested)
    return backend.name, reason


@pytest.mark.parametrize("capability", WITH_BITBLAS + NEWER)
@pytest.mark.parametrize("installed", [True, False])
def test_no_gpu_lands_on_the_reference(capability, installed, pretend):
    gpu = pretend(capability, installed=("triton", "bitblas") if installed else ("triton",))
    for bits in WIDTHS:
        able = installed and capability in WITH_BITBLAS and bits in (2, 4)
        assert backends.first_for([gpu], bits).name == ("bitblas" if able else "triton")
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            name, reason = chosen(LAYER._replace(bits=bits), dtype)
            assert name == ("bitblas" if able and dtype == torch.float16 else "triton")
            assert reason.startswith("not bitblas: ") == (name == "triton")


@pytest.mark.parametrize(
    ("machine", "scheme", "reason"),
    [
        (dict(capability=(8, 0), installed=("triton",)), LAYER, "not installed"),
        (dict(capability=(8, 0), nvcc=False), LAYER, "nvcc was not found"),
        (dict(capability=(9, 4), is_amd=True), LAYER, "NVIDIA"),
        (dict(capability=(8, 0)), LAYER._replace(bits=8), "2 and 4 bits"),
        (dict(capability=(8, 0)), LAYER._replace(code="trellis"), "no kernel for the trellis code"),
        (dict(capability=(8, 0)), Scheme.for_shape((262144, 8192), 4), "32-bit offsets"),
    ],
)
def test_each_refusal_has_its_reason(machine, scheme, reason, pretend):
    pretend(**machine)
    assert chosen(scheme)[0] == "triton" and reason in chosen(scheme)[1]
    with pytest.raises(ValueError, match=reason):
        chosen(scheme, requested="bitblas")


@pytest.mark.parametrize(
    ("machine", "reason"),
    [(dict(capability=(8, 0), installed=("bitblas",)), "pip install triton"), (dict(capability=(6, 1)), "not sm_61")],
)
def test_the_slow_path_is_announced_once(machine, reason, pretend):
    pretend(**machine)
    with pytest.warns(UserWarning, match=f"slow reference.*{reason}") as caught:
        assert {chosen(LAYER._replace(bits=bits))[0] for bits in WIDTHS} == {"reference"}
    assert len(caught) == 1


def test_a_cpu_never_gets_a_gpu_back_end_unasked(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backends.choose(LAYER, cpu, torch.float16, "auto").backend.name == "cpu"
    monkeypatch.delenv("TRITON_INTERPRET")
    for name in ("triton", "bitblas"):
        with pytest.raises(ValueError, match="GPU, and the layer is on cpu"):
            backends.choose(LAYER, cpu, torch.float16, name)


def test_on_newer_gpus_auto_waits_for_a_measurement(pretend):
    gpu = pretend((9, 0))
    assert chosen(requested="bitblas")[0] == "bitblas" and "bench --tune" in chosen()[1]
    assert [b.name for b in backends.selection.contenders(LAYER, CUDA, torch.float16, "auto")] == ["bitblas", "triton"]
    for fastest in ("bitblas", "triton"):
        dispatch.record_preference(LAYER, gpu, torch.float16, fastest)
        backends.selection.forget()
        assert (chosen()[0], chosen(LAYER._replace(bits=2))[0]) == (fastest, "triton")


def test_diagnosis(pretend):
    pretend((8, 6), nvcc=False)
    found = {name: (problem, remedy) for name, problem, remedy in backends.diagnose()}
    assert found["bitblas"][0] == "nvcc was not found" and "CUDA_HOME" in found["bitblas"][1]
    assert found["triton"] == found["cpu"] == found["reference"] == (None, None)
    pretend(None)
    assert all("no GPU" in problem for _, problem, _ in backends.diagnose()[:2])


@pytest.mark.slow
def test_importing_the_package_loads_no_kernels():
    lazy = {"bitblas", "hf_lowbit.backends.triton.launch"}
    code = f"import sys, hf_lowbit; sys.exit(len({lazy} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("gpu", "out_features", "dtype", "with_bitblas", "expected"),
    [
        (A100, 4096, torch.bfloat16, False, "1 decode, 2-128 batch, 129+ dense"),
        (A100, 4096, torch.float16, True, "1 bitblas, 2-128 batch, 129+ dense"),
        (A100, 8192, torch.float16, True, "1 bitblas, 2-64 batch, 65-128 bitblas, 129+ dense"),
        (A100, 4096, torch.float32, False, "1-8 decode, 9+ dense"),
        (T4, 4096, torch.float16, False, "1-8 decode, 9+ dense"),
        (T4, 4096, torch.float16, True, "1 bitblas, 2-8 decode, 9-128 bitblas, 129+ dense"),
    ],
)
def test_default_dispatch(gpu, out_features, dtype, with_bitblas, expected):
    found = dispatch_for(LAYER._replace(out_features=out_features), gpu, dtype, with_bitblas)
    assert str(found) == f"rows {expected} (default)"


def test_a_measured_dispatch_replaces_the_default_for_its_own_layer_and_gpu():
    measured = Dispatch.of([(1, "decode"), (2, "decode"), (4, "bitblas"), (16, "batch"), (32, "dense")], measured=True)
    assert not dispatch_for(LAYER, A100, torch.float16, True).measured
    record(LAYER, A100, torch.float16, True, measured)
    record(LAYER._replace(bits=2), A100, torch.float16, True, Dispatch.of([(1, "dense")]))
    found = dispatch_for(LAYER, A100, torch.float16, True)
    assert [found.route(rows) for rows in (1, 2, 3, 4, 5, 16, 17)] == 2 * ["decode"] + 2 * ["bitblas"] + 2 * [
        "batch"
    ] + ["dense"]
    assert str(dispatch_for(LAYER._replace(bits=2), A100, torch.float16, True)) == "rows 1+ dense (measured)"
    assert not dispatch_for(LAYER, T4, torch.float16, True).measured
    assert not dispatch_for(LAYER, A100, torch.float16, False).measured


@pytest.mark.parametrize(
    "steps", ['"batch"', '[[4, "batch"], [2, "decode"]]', '[[1, "fast"]]', '[[9999, "batch"]]', "[["]
)
def test_a_damaged_table_is_reported_and_ignored(steps):
    record(LAYER, A100, torch.float16, False, Dispatch.of([(1, "batch")]))
    (key,) = json.loads(dispatch.table_path().read_text())
    dispatch.table_path().write_text(f"{{{json.dumps(key)}: {steps}}}")
    with pytest.warns(UserWarning, match="dispatch.json is ignored"):
        assert not dispatch_for(LAYER, A100, torch.float16, False).measured


def test_a_table_of_the_first_release_is_used():
    key = "A100, 4096x4096, 4 bits in groups of 32, float16, bitblas"
    dispatch.table_path().parent.mkdir()
    dispatch.table_path().write_text(json.dumps({key: [[2, "bitblas"], [4, "decode"], [64, "batch"]]}))
    found = dispatch_for(LAYER, A100, torch.float16, True)
    assert str(found) == "rows 1-2 bitblas, 3-4 decode, 5-64 batch, 65+ dense (measured)"


def test_a_new_back_end_is_chosen_and_refuses_by_what_it_declares(monkeypatch):
    class Narrow(ReferenceBackend):
        name, widths, dtypes = "narrow", (3, 4), (torch.float16,)

    def refusal(scheme, dtype=torch.float16):
        return backends.choose(scheme, torch.device("cpu"), dtype, "auto").reason

    monkeypatch.setattr(backends.selection, "BACKENDS", [Narrow(), *backends.selection.BACKENDS])
    monkeypatch.setattr(LAYER.rules, "backends", ("narrow", *LAYER.rules.backends))
    assert backends.choose(LAYER, torch.device("cpu"), torch.float16, "auto").backend.name == "narrow"
    assert refusal(LAYER._replace(bits=8)) == "not narrow: it takes 3 and 4 bits, not 8"
    assert refusal(LAYER, torch.float32) == "not narrow: it takes float16, not float32"
    assert refusal(LAYER._replace(code="affine")) == "not narrow: it has no kernel for the affine code"
    assert backends.diagnose()[0] == ("narrow", None, None)
