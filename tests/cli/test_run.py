import json
import os
import subprocess
import sys

import pytest
import torch
from published import float_checkpoint, succeeds
from tiny import load, logits

RUN = [sys.executable, "-c", "import sys; from hf_lowbit_cli import main; sys.exit(main())", "run"]
PATH_FIRST = "import sys, importlib.machinery as m; sys.meta_path.insert(0, m.PathFinder)"  # before an editable install


def run(*words, path=None, **options):
    paths = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | options.pop("env", {})
    return subprocess.run([*RUN, *map(str, words)], capture_output=True, text=True, env=environment, **options)


def test_a_grandchild_gets_the_plugin_with_transformers_and_no_sooner(tmp_path):
    for name in ("transformers", "hf_lowbit"):  # stand-ins beside the script, which spare the seconds of importing
        (tmp_path / f"{name}.py").write_text(f"{PATH_FIRST}\nprint('{name}')")
    (tmp_path / "child.py").write_text(
        "import importlib.util\nimportlib.util.find_spec('transformers')\nprint('found')\nimport transformers"
    )
    parent = "import subprocess, sys; print('parent', flush=True); "
    (tmp_path / "parent.py").write_text(parent + "subprocess.run([sys.executable, 'child.py'])")
    assert run("parent.py", cwd=tmp_path).stdout.split() == ["parent", "found", "transformers", "hf_lowbit"]


def test_another_sitecustomize_still_runs_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("runs = 'once'")
    code = "import sys, sitecustomize; print(sitecustomize.runs, 'torch' in sys.modules)"
    result = run(*RUN, "python", "-c", code, path=tmp_path)
    assert (result.stdout, result.stderr) == ("once False\n", "")


def test_arguments_input_and_status_pass_through():
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    result = run("--", "python", "-c", code, "--help", "a b", "--", "$HOME", input="typed")
    assert (result.returncode, result.stdout) == (7, "['--help', 'a b', '--', '$HOME'] typed\n")


@pytest.mark.parametrize(("words", "message"), [([], "name the program"), (["no-such"], "no program no-such")])
def test_a_missing_program_is_named(words, message):
    result = run(*words)
    assert result.returncode == 1 and message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("first", ["hf_lowbit", "accelerate", "peft", "diffusers.models", "sentence_transformers"])
def test_whatever_is_imported_first(first):
    result = run("python", "-c", f"import {first}, transformers, sys; sys.modules['hf_lowbit'].LowBitConfig()")
    assert result.returncode == 0, result.stderr


def test_lm_eval_scores_a_packed_checkpoint(tmp_path):
    pytest.importorskip("lm_eval")
    packed, data = tmp_path / "packed", tmp_path / "data.jsonl"
    succeeds("quantize", float_checkpoint(tmp_path / "float"), packed, "--bits", 3)
    data.write_text(json.dumps({"text": "w5 w6 w7", "next": "w8"}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "text",
        "doc_to_target": " {{next}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model = ["--model", "hf", "--model_args", f"pretrained={packed},dtype=float32", "--device", "cpu"]
    offline = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    tasks = ["--tasks", tmp_path / "local.yaml", "--output_path", tmp_path / "out"]
    result = run("python", "-m", "lm_eval", *model, *tasks, env=offline)
    assert result.returncode == 0, result.stderr[-3000:]
    scores = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())["results"]["local"]
    expected = 1 / logits(load(packed), torch.tensor([[5, 6, 7]]))[0, -1].softmax(-1)[8]
    assert scores["perplexity,none"] == pytest.approx(float(expected), rel=1e-3)
