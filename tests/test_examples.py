import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

from loopback_hub import on_hub
from published import files_in, float_checkpoint

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run(name, *arguments):
    printed = io.StringIO()
    with mock.patch.multiple(sys, argv=[name, *arguments], stdout=printed):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


def test_pipeline():
    printed = run("text_pipeline.py", MODEL)
    assert sum(map(int, re.findall(r"q_proj +(\d+) +[4-8] ", printed))) == 30 and "Paris" in printed


def test_plan():
    sizes = [int(size) for size in re.findall(r"bits: (\d+) MiB of weights", run("plan_first.py", MODEL))]
    assert 256 > sizes[0] > sizes[1] > sizes[2] > 0


@on_hub
def test_push_and_pull(hub, tmp_path):
    hub.put("org/base", files_in(float_checkpoint("float")))
    assert "user/packed gives the same logits: True" in run("push_and_pull.py", "packed", "org/base")
    assert hub.repos["user/packed"].private
