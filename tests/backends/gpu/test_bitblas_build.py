"""Building operators: with the real BitBLAS and nvcc, and what the cache does when builds fail or race."""

import hashlib
import json
import shutil
import subprocess
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import tiny_model
from torch import nn

from hf_lowbit import LowBitConfig, quantize, summary
from hf_lowbit.backends import gpus, selection
from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.bitblas import backend as bitblas_backend
from hf_lowbit.backends.bitblas import cache as bitblas_cache
from hf_lowbit.backends.bitblas.cache import Job
from hf_lowbit.backends.bitblas.layout import Shape
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit_cli import main

triton = pytest.importorskip("triton")

JOB = Job(Shape(4, 32, 128, 256), "sm_80")


@pytest.fixture
def real_builder(pretend, monkeypatch, tmp_path):
    if not gpus.is_installed("bitblas"):
        pytest.skip("BitBLAS is not installed")
    if shutil.which("nvcc") is None:
        pytest.skip("there is no nvcc on PATH")
    pretend((8, 0))
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("job", [Job(Shape(4, 32, 640, 768), "sm_90"), Job(Shape(2, 512, 128, 512), "sm_80")], ids=str)
def test_our_config_builds(job, real_builder, tmp_path):
    shape, folder = job.shape, bitblas_cache.libraries_of(job)
    for name in bitblas_cache.LIBRARIES:
        assert job.architecture in subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-lelf", folder / name], text=True
        )
    one_row, rows = ((folder / name).read_text() for name in ("one_row.cu", "rows.cu"))
    assert "float accum_res" in one_row and "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" in rows
    assert all(f"decode_i{shape.bits}u_to_f16_scale_zeros_original" in source for source in (one_row, rows))
    # The padding is right only while a block covers 8 and 128 outputs.
    assert f"<<<dim3({shape.out_features // 8}, 1, 1), dim3(32, 8, 1)" in one_row
    assert f"<<<dim3({shape.out_features // 128}, (m + 127) / 128, 1)" in rows
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.slow
def test_a_library_that_cannot_launch_falls_back(real_builder, interpreter, monkeypatch):
    """With no driver the real libraries load, and return from every call without a word."""
    with pytest.warns(UserWarning, match="its operator disagrees with the reference"):
        model = quantize(nn.Sequential(nn.Linear(64, 40)).half())
    assert summary(model).layers[0].backend == "triton"


@pytest.mark.slow
def test_tuning_gives_libraries_that_do_not_split(real_builder, bitblas_environment, monkeypatch):
    for name, value in bitblas_environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bitblas_cache, "TUNING_CANDIDATES", 1)
    monkeypatch.setenv("PRETEND_TIMING", "1")
    bitblas_cache.build([job := Job(Shape(4, 32, 1024, 1024), "sm_80")], tuned=True)
    folder = bitblas_cache.require(bitblas_cache.folder_of(job, tuned=True))
    assert bitblas_cache.libraries_of(job) == folder
    assert "m <= 16" in (source := (folder / "rows.cu").read_text()) and "atomic" not in source.lower()


@pytest.fixture
def builder(pretend, bitblas_environment, monkeypatch, tmp_path):
    """`builder(code)` replaces the builder's script, and returns a function that counts its runs."""
    pretend((8, 0))

    def install(code="for name in ('one_row.so', 'rows.so'): open(name, 'w').write(name)"):
        runs, script = tmp_path / "runs", tmp_path / "builder.py"
        script.write_text(f"import os, sys\nopen({str(runs)!r}, 'a').write('.')\n{textwrap.dedent(code)}\n")
        monkeypatch.setattr(bitblas_cache, "BUILDER", script)
        return lambda: len(runs.read_text())

    return install


def test_racing_loads_build_once(builder):
    runs = builder()
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: bitblas_cache.libraries_of(JOB), range(4)))
    assert len(folders) == runs() == 1


def test_operators_built_ahead_serve_where_nothing_can_be_built(builder, pretend, tmp_path, capsys):
    runs = builder()
    tiny_model(hidden_size=64, intermediate_size=300, vocab_size=64).config.save_pretrained(tmp_path / "model")
    assert main(["prebuild", str(tmp_path / "model"), "--hardware", "H100", "--codebook", "grid", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["operators"]) == runs() == 3
    pretend((9, 0), installed=("triton",), nvcc=False)
    built, other = (Scheme.for_shape(shape, 4) for shape in ((300, 64), (600, 64)))
    assert selection.choose(built, torch.device("cpu"), torch.float16, "bitblas").backend is selection.named("bitblas")
    assert bitblas_cache.libraries_of(Job(Shape(4, 32, 384, 256), "sm_90")).is_dir() and runs() == 3
    with pytest.raises(ValueError, match="no operator for this layer, and BitBLAS is not installed"):
        selection.choose(other, torch.device("cpu"), torch.float16, "bitblas")


@pytest.mark.parametrize("name", ["128x256-4bit-group32", "128x256-4bit-group32-tuned"])
def test_an_operator_of_the_first_release_is_used(name, pretend, tmp_path):
    pretend((8, 0), installed=("triton",), nvcc=False)
    (folder := tmp_path / "cache" / "bitblas" / "sm_80-0123456789ab" / name).mkdir(parents=True)
    for file, text in {"one_row.so": "a", "rows.so": "b", "checksum": hashlib.sha256(b"ab").hexdigest()}.items():
        (folder / file).write_text(text)
    assert bitblas_cache.libraries_of(JOB) == folder


def test_a_damaged_library_is_built_again(builder):
    runs = builder()
    (bitblas_cache.libraries_of(JOB) / "rows.so").write_text("row")
    assert (bitblas_cache.libraries_of(JOB) / "rows.so").read_text() == "rows.so"
    assert runs() == 2


def test_an_interrupted_build_is_not_remembered_as_a_failure(builder):
    builder("raise KeyboardInterrupt")
    with pytest.raises(InterruptedError):
        bitblas_cache.libraries_of(JOB)
    builder()
    assert bitblas_cache.is_built(bitblas_cache.libraries_of(JOB))


def test_the_builder_sees_only_the_layers_gpu(builder, monkeypatch):
    builder("for name in ('one_row.so', 'rows.so'): open(name, 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert (bitblas_cache.libraries_of(JOB._replace(device_index=1)) / "rows.so").read_text() == "3"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("print('nvcc fatal : Unsupported gpu'); sys.exit('BitBLAS gave no library')", "Unsupported gpu; BitBLAS gave"),
        ("os.kill(os.getpid(), 9)", "ended by signal 9"),
    ],
)
def test_a_failed_build_warns_once_and_is_not_repeated(code, reason, builder, interpreter):
    def load(**fields):
        return quantize(nn.Sequential(nn.Linear(64, 40), nn.Linear(288, 40)).half(), LowBitConfig(**fields))

    runs = builder(code)
    for _ in range(2):
        selection.forget()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            model = load()
        assert [reason in str(warning.message) for warning in caught if warning.category is UserWarning] == [True]
        assert {layer.backend for layer in summary(model).layers} == {"triton"}
        assert runs() == 2
    with pytest.raises(BackendFailure, match=reason):
        load(backend="bitblas")
    assert runs() == 4


def test_an_unusable_cache_folder_falls_back(builder, interpreter, monkeypatch, tmp_path):
    builder()
    (tmp_path / "cache").write_text("a file")
    monkeypatch.setattr(bitblas_backend, "load_library", lambda path: pytest.fail("nothing was built"))
    with pytest.warns(UserWarning, match="NotADirectoryError"):
        assert not quantize(nn.Sequential(nn.Linear(64, 40)).half())[0].is_repacked
