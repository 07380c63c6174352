import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import saved, tiny_model

from hf_lowbit import LowBitConfig, plan
from hf_lowbit.backends import native
from hf_lowbit.planning.machine.described import resolve_hardware
from hf_lowbit.text.sizes import format_size
from hf_lowbit_cli import main
from hf_lowbit_cli.arguments import add_model_arguments
from hf_lowbit_cli.commands import options

REMOTE_CODE = """\
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(saved(tiny_model(), tmp_path_factory.mktemp("float")))


def parsed(*arguments):
    parser = argparse.ArgumentParser()
    add_model_arguments(parser)
    return parser.parse_args(arguments)


def test_the_table_compares_the_widths_and_gives_reasons(folder, capsys):
    assert main(["plan", folder, "--hardware", "2xT4", "--bits", "3"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for option in plan(folder, hardware="2xT4").widths:
        (row,) = (line for line in lines if line.startswith(option.label))
        assert format_size(option.weight_bytes) in row
        assert row.endswith("asked, recommended") == (option.bits == 3)
    assert any("float16" in line and "7.5 has no bfloat16" in line for line in lines)


def test_quantize_dry_run_is_the_plan_and_writes_nothing(folder, tmp_path, capsys):
    flags = ["--hardware", "A10", "--context-length", "100", "--batch-size", "2", "--bits", "6", "--json"]
    expected = plan(folder, LowBitConfig(6), hardware="A10", context_length=100, batch_size=2).to_dict()
    for command in (["plan", folder], ["quantize", folder, str(tmp_path / "out"), "--dry-run"]):
        assert main([*command, *flags]) == 0
        assert json.loads(capsys.readouterr().out) == expected
    assert not list(tmp_path.iterdir())


def test_quantize_carries_out_a_saved_plan(folder, tmp_path):
    file = str(tmp_path / "plan.yaml")
    assert main(["plan", folder, "--hardware", "A100", "--bits", "3", "--skip", "lm_head", "--output", file]) == 0
    assert main(["quantize", folder, str(tmp_path / "out"), "--plan", file]) == 0
    packed = plan(tmp_path / "out", hardware="A100")
    assert (
        packed.weight_bytes
        == plan(folder, LowBitConfig(3, modules_to_not_convert=["lm_head"]), hardware="A100").weight_bytes
    )


def test_flags_win_over_a_plan_and_another_model_draws_a_warning(folder, tmp_path, capsys):
    file = str(tmp_path / "plan.json")
    main(["plan", folder, "--hardware", "A100", "--max-size", "150KB", "--portable", "--output", file])
    config = options.config_from(parsed(folder + "/", "--plan", file, "--bits", "8"))
    assert config == LowBitConfig(8, portable=True, compute_dtype="bfloat16")
    assert "warning" not in capsys.readouterr().err
    assert options.config_from(parsed("another/model", "--plan", file)).max_size == "150KB"
    assert f"was made for {folder}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("parallelism", "gpus", "flags", "device_map"),
    [
        ("none", 0, [], None),
        ("offload", 0, [], "auto"),
        ("data", 2, [], "cuda"),
        ("tensor", 2, [], "auto"),
        ("tensor", 2, ["--backend", "cpu"], None),
        ("tensor", 2, ["--device", "CUDA:1"], "cuda:1"),
    ],
)
def test_the_device_follows_the_plan_and_the_machine(tmp_path, monkeypatch, parallelism, gpus, flags, device_map):
    monkeypatch.setattr(options, "gpu_count", lambda: gpus)
    (file := tmp_path / "p.yaml").write_text(
        f"plan_version: 1\nrecommended: {{quantization: {{}}, parallelism: {parallelism}}}"
    )
    assert options.loading_options(parsed("model", "--plan", str(file), *flags)).get("device_map") == device_map


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["{folder}", "--output", "{empty}/plan.txt"], "must end in .yaml"),
        (["{folder}", "--output", "{empty}/absent/plan.yaml"], "cannot write"),
        (["{folder}", "--hardware", "TPU"], "no preset is called"),
        (["{folder}", "--plan", "{empty}/plan.yaml"], "cannot read"),
        (["{folder}", "--max-size", "lots"], "max_size must be"),
        (["{empty}"], "has no config.json"),
        (["{empty}/absent"], "there is no folder or file"),
        ([""], "name is empty"),
    ],
)
def test_an_error_is_one_line_and_a_failing_status(folder, tmp_path, capsys, arguments, cause):
    assert main(["plan", *(argument.format(folder=folder, empty=tmp_path) for argument in arguments)]) == 1
    output = capsys.readouterr()
    assert cause in output.err and output.err.count("\n") == 1 and not output.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model_type", ["own", "llama"])
def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch, capsys, model_type):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker, source = tmp_path / "ran", tmp_path / f"source_{model_type}"
    source.mkdir()
    (source / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    fields = tiny_model().config.to_dict() | {"model_type": model_type, "auto_map": auto_map}
    (source / "config.json").write_text(json.dumps(fields))
    assert main(["plan", str(source)]) == (model_type == "own")
    assert ("--trust-remote-code" in capsys.readouterr().err) == (model_type == "own")
    assert not marker.exists()
    if model_type == "own":
        assert main(["plan", str(source), "--trust-remote-code"]) == 0
        assert marker.exists() and "(OwnModel)" in capsys.readouterr().out


def test_doctor_reports_each_back_end_and_its_report_is_a_hardware_file(tmp_path, capsys):
    assert main(["doctor", "--json"]) == 0
    (file := tmp_path / "machine.json").write_text(capsys.readouterr().out)
    report = json.loads(file.read_text())
    assert resolve_hardware(file).to_dict() == report["hardware"]
    assert [entry["name"] for entry in report["backends"] if entry["works"]][-2:] == ["cpu", "reference"]
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"works, on its {native.instruction_sets()[0]} kernels" in text
    assert all(entry[key] in text for entry in report["backends"] for key in ("problem", "remedy") if entry[key])


@pytest.mark.skipif(importlib.util.find_spec("optimum") is None, reason="the optimum extra is not installed")
def test_the_same_commands_run_under_optimum_cli(folder):
    command = [Path(sys.executable).with_name("optimum-cli"), "lowbit", "plan", folder, "--hardware", "T4", "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == plan(folder, hardware="T4").to_dict()
