import copy
import pickle

import pytest
import torch
from tiny import TOKENS, VOCAB, logits, relative_error, tiny_model
from transformers import DynamicCache

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.decode import cache as rooms
from hf_lowbit.decode import decoder, remove_acceleration


@pytest.fixture
def fused_steps(monkeypatch):
    """The token count of each layer call that the core has run."""
    counts, step = [], decoder._step

    def counted(layer, inputs, *rest):
        if (outputs := step(layer, inputs, *rest)) is not None:
            counts.append(inputs.shape[1])
        return outputs

    monkeypatch.setattr(decoder, "_step", counted)
    return counts


def packed(family="qwen2", dtype="float32", int8=False, **fields):
    """Large weights and uneven norms, so that a mistake in attention or in a norm shows in the logits."""
    model = tiny_model(family, initializer_range=0.1, **{"head_dim": 32} | fields)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return quantize(model, LowBitConfig(compute_dtype=dtype, int8_activations=int8))


def stock(model):
    model = copy.deepcopy(model)
    remove_acceleration(model)
    return model


@torch.no_grad()
def in_steps(model, tokens=TOKENS, sizes=(4, 1, 3, 1), cache=None):
    cache = DynamicCache() if cache is None else cache
    return torch.cat([model(part, cache=cache).logits.float() for part in tokens.split(list(sizes), 1)], 1)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 48}),
    ],
)
def test_it_gives_the_logits_of_the_stock_layers(instruction_set, fused_steps, family, fields):
    model = packed(family, **fields)
    assert relative_error(in_steps(model), logits(stock(model))) < 1e-5
    assert fused_steps == [4, 4, 1, 1, 3, 3, 1, 1]


@pytest.mark.parametrize(("dtype", "int8"), [("bfloat16", False), ("float16", False), ("float32", True)])
def test_it_rounds_no_worse_than_the_stock_layers(instruction_set, fused_steps, dtype, int8):
    model, exact = packed(dtype=dtype, int8=int8), logits(packed())
    assert relative_error(in_steps(model), exact) < 1.2 * relative_error(logits(stock(model)), exact)
    assert len(fused_steps) == 8


def test_long_prompts_wide_batches_and_a_cache_that_outgrows_its_room(fused_steps, monkeypatch):
    monkeypatch.setattr(rooms, "SPARE_TOKENS", 2)
    model = packed()
    for batch, prompt in ((2, 300), (40, 9)):
        tokens = torch.randint(VOCAB, (batch, prompt + 7), generator=torch.Generator().manual_seed(0))
        assert relative_error(in_steps(model, tokens, [prompt] + [1] * 7), logits(stock(model), tokens)) < 1e-5
    assert len(fused_steps) == 32


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"attention_mask": torch.tensor([[0, 0, 0] + [1] * 6, [1] * 9])},
        {"prompt_lookup_num_tokens": 3, "inputs": TOKENS[:1].repeat(1, 2)},
    ],
    ids=["greedy", "beams", "padded", "speculative"],
)
def test_generation_gives_the_same_tokens(fused_steps, options):
    model, options = packed(), {"inputs": TOKENS, "max_new_tokens": 12, "pad_token_id": 0} | options
    assert torch.equal(model.generate(**options), stock(model).generate(**options))
    assert fused_steps


@pytest.mark.parametrize(
    ("fields", "options"),
    [({"sliding_window": 4}, {}), ({}, {"cache_implementation": "static"}), ({"hidden_act": "gelu"}, {})],
)
def test_what_it_cannot_do_is_left_to_the_stock_layers(fused_steps, fields, options):
    model, options = packed("mistral", **fields), {"max_new_tokens": 8, "pad_token_id": 0} | options
    assert torch.equal(model.generate(TOKENS, **options), stock(model).generate(TOKENS, **options))
    assert not fused_steps


def test_a_plain_forward_pass_and_autograd_are_never_fused(fused_steps):
    model = packed()
    logits(model)
    assert model(TOKENS, cache=DynamicCache()).logits.requires_grad
    assert not fused_steps


def _double(module, args, output):
    return output * 2


CHANGES = {
    "hook": lambda layer: layer.mlp.up_proj.register_forward_hook(_double),
    "pre-hook": lambda layer: layer.mlp.act_fn.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "wrapped": lambda layer: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj, torch.nn.Tanh())),
    "forward": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "new norm": lambda layer: setattr(layer.input_layernorm.weight, "data", torch.full((96,), 2.0)),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "in place": lambda layer: layer.self_attn.v_proj.bias.data.add_(1),
    "written": lambda layer: layer.mlp.down_proj.weight.data.mul_(3),
}


@pytest.mark.filterwarnings("ignore:A packed weight was written")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_after_the_first_call_takes_effect(change):
    model = packed()
    before = in_steps(model)
    change(model.model.layers[1])
    assert relative_error(in_steps(model), logits(model)) < 1e-5 < relative_error(before, logits(model)) / 100


def test_bidirectional_attention_is_left_to_the_stock_layers():
    model = packed()
    causal, model.config.is_causal = logits(model), False
    assert (
        relative_error(in_steps(model, sizes=[9]), logits(model)) < 1e-5 < relative_error(causal, logits(model)) / 100
    )


@pytest.mark.parametrize("patched", ["Qwen2MLP.forward", "apply_rotary_pos_emb"])
def test_a_users_patch_of_the_models_code_takes_effect(monkeypatch, patched):
    model = packed()
    before = in_steps(model)
    monkeypatch.setattr(
        f"transformers.models.qwen2.modeling_qwen2.{patched}", lambda a, b, *angles: (a, b) if angles else b
    )
    assert relative_error(in_steps(model), logits(model)) < 1e-5 < relative_error(before, logits(model)) / 100


def test_a_shallow_copy_of_a_layer_runs_its_own_parts():
    model = packed()
    in_steps(model)
    replica = model.model.layers[1] = model.model.layers[1]._replicate_for_data_parallel()
    replica.mlp = model.model.layers[0].mlp
    assert relative_error(in_steps(model), logits(stock(model))) < 1e-5


def test_the_spare_room_of_a_cache_holds_nothing():
    cache = DynamicCache()
    in_steps(packed(), cache=cache)
    assert not cache.layers[0].keys._base[:, :, 9:].any()


def test_casting_copying_and_pickling_after_a_call(fused_steps):
    model = packed()
    expected = in_steps(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert relative_error(in_steps(model.to(torch.float16)), expected) < 5e-3
    assert all(torch.equal(in_steps(other), expected) for other in copies)
    assert len(fused_steps) == 4 * 8


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda cache: _with_layers(cache, copy.copy)])
def test_copies_of_a_cache_and_kept_tensors_do_not_disturb_each_other(duplicate):
    model, cache, other_tokens = packed(), DynamicCache(), torch.cat([TOKENS[:, :5], TOKENS[:, :4]], 1)
    in_steps(model, TOKENS[:, :5], [5], cache)
    other = duplicate(cache)
    for position in range(5, 9):
        ours = in_steps(model, TOKENS[:, position, None], [1], cache)
        theirs = in_steps(model, other_tokens[:, position, None], [1], other)
    assert relative_error(ours, logits(model)[:, -1:]) < 1e-5
    assert relative_error(theirs, logits(model, other_tokens)[:, -1:]) < 1e-5
    kept = cache.layers[0].keys
    values = kept.clone()
    cache.crop(-3)
    in_steps(model, TOKENS[:, :2], [1, 1], cache)
    assert torch.equal(kept, values)


def _with_layers(cache, duplicate):
    other = copy.copy(cache)
    other.layers = [duplicate(layer) for layer in cache.layers]
    return other


def test_a_cache_of_another_batch_size_is_still_an_error():
    model, cache = packed(), DynamicCache()
    in_steps(model, TOKENS[:1], [9], cache)
    with pytest.raises(RuntimeError, match="must match"):
        in_steps(model, TOKENS[:, :1], [1], cache)
