from pathlib import Path

import pytest
from tiny import tiny_model

from hf_lowbit import LowBitConfig, plan
from hf_lowbit.planning.plan_file import read_plan
from hf_lowbit.text.documents import read_document, write_document

VERSION_1 = Path(__file__).parent / "plans" / "version-1.yaml"
SETTINGS = LowBitConfig(5, group_size=64, overrides={"*.down_proj": {"bits": 6}}, compute_dtype="bfloat16")


def test_a_plan_of_version_1_keeps_opening():
    assert read_plan(VERSION_1) == ("HuggingFaceTB/SmolLM2-135M-Instruct", SETTINGS, "data")


@pytest.mark.parametrize(("version", "is_mixed"), [(1, False), (2, True)])
def test_a_plain_width_in_a_plan_of_version_1_stays_uniform(tmp_path, version, is_mixed):
    text = f"plan_version: {version}\nrecommended: {{quantization: {{bits: 4}}, parallelism: none}}"
    (tmp_path / "plan.yaml").write_text(text)
    assert read_plan(tmp_path / "plan.yaml").config.leaves_layers_open == is_mixed


@pytest.mark.parametrize("name", ["plan.yaml", "plan.YML", "plan.json"])
def test_a_plan_comes_back_as_written_with_the_fields_of_version_1(tmp_path, name):
    found = plan(tiny_model(), SETTINGS.replace(compute_dtype="auto"), hardware="2xA100")
    write_document(tmp_path / name, found.to_dict())
    assert read_document(tmp_path / name) == found.to_dict()
    assert read_plan(tmp_path / name)[1:] == (SETTINGS, "data")
    assert found.to_dict().keys() >= read_document(VERSION_1).keys()
    assert plan(tiny_model(), SETTINGS, hardware=tmp_path / name).hardware == found.hardware


def test_an_automatic_float16_stays_automatic_so_that_it_is_checked():
    found = plan(tiny_model(), hardware="T4").to_dict()
    assert (found["dtype"], found["recommended"]["quantization"]["compute_dtype"]) == ("float16", "auto")


def test_a_plan_as_an_editor_leaves_it(tmp_path):
    text = (
        VERSION_1.read_text()
        .replace("bits: 5", 'Bits: "5"')
        .replace("bits: 6", "bits: 6.0")
        .replace("backend: auto", "backend: Auto")
    )
    (tmp_path / "plan.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_plan(tmp_path / "plan.yaml") == read_plan(VERSION_1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("plan_version: 1", "plan_version: 3", "plan_version 3 is newer"),
        ("plan_version: 1", "", "no valid plan_version"),
        ("    bits: 5", "    bits: 9", "bits must be one of"),
        ("    bits: 5", "    bitz: 5", "did you mean 'bits'"),
        ("    bits: 5", "    bits: 5\n    trust_remote_code: true", "no field 'trust_remote_code'"),
        ("  parallelism: data", "  parallelism: pipeline", "parallelism must be one of"),
        ("recommended:", "advised:", "`recommended` must hold"),
    ],
)
def test_a_bad_plan_is_named_with_the_cause(tmp_path, old, new, cause):
    (tmp_path / "plan.yaml").write_text(VERSION_1.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"plan.yaml.*{cause}"):
        read_plan(tmp_path / "plan.yaml")
