import re

import pytest
import torch
from tiny import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from hf_lowbit import LowBitConfig
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.methods import grid
from hf_lowbit.planning.fitting import assignment_for, widest_within
from hf_lowbit.planning.machine.hardware import this_machine
from hf_lowbit.planning.recipe.allocation import allocate, allocate_by_sensitivity
from hf_lowbit.planning.recipe.assignment import assign
from hf_lowbit.planning.recipe.footprint import weight_bytes
from hf_lowbit.planning.recipe.sensitivity import expected_sensitivity


def skeleton(model_type="llama", **fields):
    shape = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=6, num_attention_heads=9)
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **shape | {"num_key_value_heads": 3} | fields)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def uniform_bytes(model, bits, **fields):
    return weight_bytes(model, assign(model, LowBitConfig(**fields), bits))


def mixed(model, size, **fields):
    config = LowBitConfig(**fields)
    return allocate(model, config, assign(model, config, 4), size)


def smallest_named(model):
    with pytest.raises(ValueError, match="smallest") as caught:
        mixed(model, 1000)
    return int(re.search(r"max_size=(\d+)", str(caught.value))[1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: skeleton(tie_word_embeddings=True),
        lambda: skeleton(tie_word_embeddings=False),
        lambda: skeleton("mixtral", num_local_experts=8, vocab_size=32000),
        tiny_model,
    ],
)
def test_a_size_is_never_exceeded_and_missed_by_two_percent_at_most(build):
    model = build()
    for size in torch.linspace(smallest_named(model), uniform_bytes(model, 8), 25, dtype=torch.float64).tolist():
        assert 0.98 * size <= weight_bytes(model, mixed(model, round(size))) <= round(size)


def test_the_smallest_size_named_is_the_smallest_possible():
    model = skeleton()
    smallest = smallest_named(model)
    assert {target.scheme.bits for target in mixed(model, smallest).targets.values()} == {2}
    with pytest.raises(ValueError, match=f"max_size={smallest}"):
        mixed(model, smallest - 1)


def test_more_room_than_any_width_needs_gives_eight_bits():
    assert {target.scheme.bits for target in mixed(skeleton(), 10**12).targets.values()} == {8}


def test_what_the_user_chose_is_kept():
    model = skeleton(tie_word_embeddings=True)
    overrides = {"*.q_proj": {"bits": 8}, "*.down_proj": {"group_size": 32}}
    fields = dict(embedding_bits=3, overrides=overrides, modules_to_not_convert=["v_proj"], portable=True)
    targets = mixed(model, uniform_bytes(model, 3, **fields), **fields).targets
    assert targets["model.embed_tokens.weight"].scheme.bits == 3
    assert {t.scheme.bits for name, t in targets.items() if "q_proj" in name} == {8}
    assert {t.scheme.group_size for name, t in targets.items() if "down_proj" in name} == {32}
    assert all(t.scheme.portable and "v_proj" not in name for name, t in targets.items())
    assert {t.scheme.group_size for t in mixed(model, 30 << 20, group_size=64).targets.values()} == {64}


def codes(assignment):
    return {(target.scheme.code, target.scheme.bits > 4) for target in assignment.targets.values()}


def test_a_size_takes_the_trellis_unless_it_is_ruled_out():
    model = skeleton()
    size = uniform_bytes(model, 4)
    assert codes(mixed(model, size)) == {("trellis", False), ("grid", True)}
    assert codes(mixed(model, size, codebook="trellis")) == {("trellis", False), ("grid", True)}
    for fields in ({"codebook": "grid"}, {"backend": "bitblas"}, {"portable": True}):
        assert not any(code == "trellis" for code, _ in codes(mixed(model, size, **fields)))


def test_a_plain_width_takes_the_trellis_only_when_asked():
    model = skeleton()
    assert codes(assign(model, LowBitConfig(), 3)) == {("grid", False), ("grid", True)}
    assert codes(assign(model, LowBitConfig(codebook="trellis"), 3)) == {("trellis", False), ("grid", True)}
    with pytest.warns(UserWarning, match="no effect"):
        assign(model, LowBitConfig(codebook="trellis"), 5)
    with pytest.raises(ValueError, match="BitBLAS"):
        assign(model, LowBitConfig(codebook="trellis", backend="bitblas"), 4)
    with pytest.raises(ValueError, match="portable"):
        LowBitConfig(codebook="trellis", portable=True)


def test_the_widest_within_a_budget_counts_on_the_trellis():
    model, config = skeleton(), LowBitConfig("auto")
    budget = uniform_bytes(model, 2, codebook="trellis")
    assert widest_within(model, config.replace(codebook="grid"), budget) is None
    assert weight_bytes(model, assignment_for(model, widest_within(model, config, budget), this_machine([]))) <= budget


def test_each_fourfold_of_sensitivity_earns_a_bit():
    model, config = skeleton(), LowBitConfig(group_size=32, codebook="grid")
    uniform = assign(model, config, 4)
    sensitivity = {name: float(target.scheme.parameters) for name, target in uniform.targets.items()}
    touchy, ordinary = "model.layers.2.mlp.up_proj.weight", "model.layers.3.mlp.up_proj.weight"
    sensitivity[touchy] *= 16
    targets = allocate_by_sensitivity(
        config, uniform, sum(t.scheme.nbytes for t in uniform.targets.values()), sensitivity
    ).targets
    assert targets[touchy].scheme.bits == targets[ordinary].scheme.bits + 2


def test_a_head_is_expected_to_matter_more_than_an_input_table():
    model = skeleton(tie_word_embeddings=False)
    expected = expected_sensitivity(model, assign(model, LowBitConfig(), 4))
    assert expected["lm_head.weight"] > 4 * expected["model.embed_tokens.weight"]
    assert expected["model.layers.5.mlp.up_proj.weight"] > 4 * expected["model.layers.2.mlp.up_proj.weight"]


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", range(2, 9))
def test_the_error_formula_follows_the_real_grid(bits, group_size):
    scheme = Scheme.for_shape((64, 1024), bits, group_size)
    groups = torch.randn(65536 // group_size, group_size, generator=torch.Generator().manual_seed(0))
    rounded = grid.round_to_grid(groups, grid.search(groups, scheme), scheme)[1]
    assert scheme.expected_error == pytest.approx(float((rounded - groups).square().mean()), rel=0.1)
