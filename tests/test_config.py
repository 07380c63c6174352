import json

import pytest
import torch

from hf_lowbit import LowBitConfig


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("bits", value) for value in (1, 9, 4.0, True, "4", None)),
        *(("group_size", value) for value in (0, 48, 512, "all")),
        ("embedding_bits", 16),
        ("modules_to_not_convert", "lm_head"),
        ("modules_to_not_convert", [""]),
        ("overrides", {"*.down_proj": 6}),
        ("overrides", {"*.down_proj": {"bit": 6}}),
        ("overrides", {"*.down_proj": {"bits": 12}}),
        ("max_size", "big"),
        ("max_size", -1),
        ("calibration", []),
        ("calibration", 3),
        ("portable", "yes"),
        ("compute_dtype", torch.int8),
        ("compute_dtype", "fp64"),
        ("backend", "cuda"),
        ("int8_activations", 1),
    ],
)
def test_a_bad_value_names_its_field(field, value):
    with pytest.raises(ValueError, match=field):
        LowBitConfig(**{field: value})


def test_a_misspelt_field_suggests_the_right_one():
    with pytest.raises(ValueError, match=r"'groupsize'.*'group_size'"):
        LowBitConfig(groupsize=64)
    with pytest.raises(ValueError, match=r"'bit'.*'bits'"):
        LowBitConfig.from_dict({"quant_method": "lowbit", "bit": 4})
    with pytest.raises(ValueError, match=r"'bit'.*'bits'"):
        LowBitConfig().bit = 3


def test_it_survives_json():
    config = LowBitConfig(3, overrides={"*.o_proj": {"bits": 5}}, compute_dtype=torch.float16, int8_activations=False)
    assert LowBitConfig.from_dict(json.loads(config.to_json_string())) == config != LowBitConfig(3)
    assert LowBitConfig(**config.to_dict()) == config == LowBitConfig(**dict(config))
