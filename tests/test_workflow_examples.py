import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


def test_lora(capsys):
    runpy.run_path(str(EXAMPLES / "finetune_lora.py"))
    printed = dict(re.findall(r"^(before|reloaded): (.*)", capsys.readouterr().out, re.MULTILINE))
    assert "ninth" not in printed["before"] and printed["reloaded"] == "On the ninth tide of spring."


def test_lm_eval(capsys):
    pytest.importorskip("lm_eval")
    runpy.run_path(str(EXAMPLES / "evaluate_with_lm_eval.py"))
    assert float(re.search(r"4 bits: accuracy (\S+)", capsys.readouterr().out)[1]) >= 0.75
