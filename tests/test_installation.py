"""The main job from an installed copy, outside the checkout."""

import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from tiny import saved, tiny_model

ROOT = Path(__file__).parents[1]
MAIN_JOB = """
import sys, torch
from importlib.resources import files
from transformers import AutoModelForCausalLM, ProcessorMixin

imported_by_transformers = set(sys.modules)
import hf_lowbit

assert hf_lowbit.__file__.startswith(sys.argv[2]) and files("hf_lowbit").joinpath("py.typed").is_file()
imported_by_us = sys.modules.keys() - imported_by_transformers
assert not {"bitblas", "optimum", "jiwer", "soundfile", "matplotlib", "llama_cpp"} & imported_by_us
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=hf_lowbit.LowBitConfig(bits=4))
assert {layer.backend for layer in hf_lowbit.summary(model).layers} == {"cpu"}
assert hf_lowbit.backends.native.library._library_path().is_relative_to(sys.argv[2])
assert model.generate(torch.tensor([[5, 6]]), min_new_tokens=4, max_new_tokens=4).shape == (1, 6)
"""


def run(*command, **options):
    result = subprocess.run(
        [sys.executable, *map(str, command)], capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]


def sdist(folder):
    run("-c", f"from scikit_build_core.build import build_sdist; build_sdist({str(folder)!r})", cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


def test_the_sdist_has_all_that_the_build_needs(tmp_path):
    with tarfile.open(sdist(tmp_path)) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "hf_lowbit/backends/native/csrc").iterdir()}
    assert {"CMakeLists.txt", "LICENSE", "hf_lowbit/py.typed", *sources} <= names
    assert not any(name.endswith(".so") or ".venv" in name for name in names)


def test_the_requirements_admit_vllms_pins_and_the_versions_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {one.name: one.specifier for one in map(Requirement, project["dependencies"])}
    beside_vllm = [("transformers", "5.25.1"), ("torch", "2.14.0")]  # what vLLM 0.35.0 resolves to
    oldest = re.findall(r"(torch|transformers|huggingface_hub)==([\d.]+)", (ROOT / "Makefile").read_text())
    assert len(oldest) == 4 and all(version in ranges[name] for name, version in beside_vllm + oldest)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["a wheel from the sdist", "git"])
def test_the_main_job_runs_when_installed(tmp_path, source):
    requirement, site = f"git+{ROOT.as_uri()}", tmp_path / "site"
    if source != "git":
        run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, sdist(tmp_path))
        requirement = next(tmp_path.glob("*.whl"))
    run("-m", "pip", "install", "--no-deps", "--target", site, requirement)
    # -S leaves out the hook by which an editable install would answer for the package.
    paths = os.pathsep.join([str(site), *(path for path in sys.path if "site-packages" in path)])
    model = saved(tiny_model(), tmp_path / "model")
    run("-S", "-c", MAIN_JOB, model, site, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})


def build_with_an_empty_core(folder, **variables):
    """What the build does around compiling, in seconds."""
    with tarfile.open(sdist(folder)) as archive:
        archive.extractall(folder, filter="data")
    (project,) = folder.glob("hf_lowbit-*/")
    for source in project.rglob("*.cpp"):
        source.write_text("")
    command = [sys.executable, "-c", "from scikit_build_core.build import build_wheel; build_wheel('..')"]
    return subprocess.run(command, cwd=project, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
def test_the_wheel_claims_only_our_packages_and_hooks_nothing(tmp_path):
    assert (result := build_with_an_empty_core(tmp_path)).returncode == 0, result.stderr
    wheel = next(tmp_path.glob("*.whl"))
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"optimum/commands/register/lowbit.py", "hf_lowbit_cli/startup/sitecustomize.py"} <= names
    assert all("/" in name for name in names)  # a .pth file or a sitecustomize would lie at the top
    claims = "import sys, importlib.metadata as m; sys.path += sys.argv[1:]; found = m.packages_distributions(); "
    run("-I", "-S", "-c", claims + "assert sorted(found) == ['hf_lowbit', 'hf_lowbit_cli'], found", wheel)


def test_without_a_compiler_the_build_says_what_to_install(tmp_path):
    result = build_with_an_empty_core(tmp_path, CXX=str(tmp_path / "absent"))
    assert result.returncode != 0 and "apt install g++" in result.stdout + result.stderr
