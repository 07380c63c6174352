import json

import pytest

from hf_lowbit.backends.gpus import Gpu
from hf_lowbit.planning.machine.described import on_device, resolve_hardware
from hf_lowbit.planning.machine.hardware import Hardware

YAML = """\
cores: 16
memory: 32 GiB
instruction_sets: [avx2, avx512_bf16]
gpus:
  - name: L4
    count: 2
    memory: 24GB
    compute_capability: 8.9
    bandwidth: 300 GB/s
"""
L4 = Gpu("L4", 24 * 10**9, 8.9, 300 * 10**9)
MACHINE = Hardware(16, ("avx2", "avx512_bf16"), 32 * 2**30, (L4, L4), described=True)


@pytest.mark.parametrize(
    ("written", "name", "count", "capability"),
    [
        ("T4", "T4", 1, 7.5),
        ("Tesla v100", "V100", 1, 7.0),
        ("a10", "A10", 1, 8.6),
        ("A100-40GB", "A100", 1, 8.0),
        ("8xH100", "H100", 8, 9.0),
        ("a100_80gb x 4", "A100 80GB", 4, 8.0),
        *((text, "A100", 2, 8.0) for text in ("2xA100", "2 X a100", "A100x2", "A100:2", "2 A100", "2*A100")),
        *((text, "RTX 4090", 1, 8.9) for text in ("RTX 4090", "rtx4090", "RTX-4090", "NVIDIA GeForce RTX 4090")),
        *((text, "RTX 4090", 2, 8.9) for text in ("2x RTX 4090", "RTX 4090 x2", "2x4090", "4090x2")),
    ],
)
def test_presets(written, name, count, capability):
    assert [(gpu.name, gpu.compute_capability) for gpu in resolve_hardware(written).gpus] == [
        (name, capability)
    ] * count


def test_a_name_with_a_no_break_space(tmp_path):
    (tmp_path / "m.yaml").write_bytes("gpus:\n- name: RTX\xa04090".encode())
    for given in ("RTX\xa04090", {"gpus": [{"name": "RTX\u202f4090"}]}, tmp_path / "m.yaml"):
        assert resolve_hardware(given) == resolve_hardware("RTX 4090")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("H200", "no preset is called 'H200'"),
        ("", "no preset is called ''"),
        ("0xT4", "number of GPUs"),
        ("999999999xT4", "number of GPUs"),
        ("absent.yaml", "cannot read absent.yaml"),
        (8, "hardware must be"),
    ],
)
def test_a_bad_preset(bad, cause):
    with pytest.raises(ValueError, match=cause):
        resolve_hardware(bad)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.yaml", YAML.encode()),
        ("m.YML", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
        ("m.yaml", YAML.encode("utf-16")),
        *(("m.yaml", f"\ufeff{YAML}".encode(code)) for code in ("utf-16-be", "utf-32-le", "utf-32-be")),
        ("m.yaml", YAML.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").encode()),
        ("m.yaml", YAML.upper().replace("COMPUTE_", "Compute ").encode()),
        ("m.yaml", YAML.replace("16", "016", 1).replace("8.9", "sm_89").replace("24GB", "24g").encode()),
        ("m.json", json.dumps(MACHINE.to_dict(), indent="\t").encode("utf-8-sig")),
        ("m.json", json.dumps({"versions": {}, "hardware": MACHINE.to_dict()}).encode()),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert resolve_hardware(tmp_path / name) == resolve_hardware(str(tmp_path / name)) == MACHINE


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.txt", YAML, r"must end in \.yaml, \.yml or \.json"),
        ("m.yaml", "", "not nothing"),
        ("m.yaml", "- T4", "must hold `name: value` fields"),
        ("m.yaml", "memory: 8", "only 8 bytes; give the unit"),
        ("m.yaml", "memory: 7,5 GB", "ambiguous"),
        ("m.yaml", "memroy: 8GB", "did you mean 'memory'"),
        ("m.yaml", "memory: 8GB\nmemory: 16GB", 'line 2.*duplicate key "memory"'),
        ("m.json", '{"memory": "8GB", "Memory": "16GB"}', "'memory' is given twice"),
        ("m.yaml", "cores: 4", "needs `memory` or `gpus`"),
        ("m.yaml", "cores: -4\nmemory: 8GB", "cores must be a whole number"),
        ("m.yaml", "gpus: {name: L4, memory: 24GB}", "needs `compute_capability`"),
        ("m.yaml", "gpus: {name: T4, compute_capability: 75}", "such as 7.5"),
        ("m.yaml", "memory: 8GB\ninstruction_sets: bfloat", "instruction_sets takes"),
        ("m.yaml", "memory: 8GB\n\tcores: 4", "not valid YAML at line 2"),
        ("m.yaml", "memory: !!python/name:os.getcwd", "not valid YAML"),
        ("m.json", '{"memory": "8GB",}', "not valid JSON"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause) as raised:
        resolve_hardware(str(tmp_path / name))
    assert name in str(raised.value)


def test_a_preset_in_a_file_can_be_amended():
    machine = resolve_hardware({"gpus": ["T4", {"name": "a10", "memory": "20GB"}]})
    assert [(gpu.name, gpu.memory) for gpu in machine.gpus] == [("T4", 15 * 2**30), ("A10", 20 * 10**9)]
    assert on_device(machine, "cuda:1").gpus == machine.gpus[1:]
    assert on_device(machine, "cpu").gpus == ()
    with pytest.raises(ValueError, match="no cuda:2"):
        on_device(machine, "cuda:2")
