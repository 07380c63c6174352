import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from decoding import in_steps, packed, stock
from tiny import TOKENS, VOCAB, logits, relative_error
from transformers import DynamicCache, DynamicLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP

from hf_lowbit import compat, summary
from hf_lowbit.engine.fused import fused_layer, preparing


@pytest.mark.parametrize(("dtype", "int8"), [("bfloat16", False), ("float16", False), ("float32", True)])
def test_it_rounds_no_worse_than_the_stock_layers(instruction_set, fused_steps, dtype, int8):
    model, exact = packed(dtype=dtype, int8=int8, kv_bits=None), logits(packed())
    assert relative_error(in_steps(model), exact) < 1.2 * relative_error(logits(stock(model)), exact)
    assert len(fused_steps) == 8


def test_long_prompts_and_wide_batches(fused_steps):
    model = packed()
    for batch, prompt in ((2, 300), (40, 9)):
        tokens = torch.randint(VOCAB, (batch, prompt + 7), generator=torch.Generator().manual_seed(0))
        assert relative_error(in_steps(model, tokens, [prompt] + [1] * 7), logits(stock(model), tokens)) < 1e-5
    assert len(fused_steps) == 32


@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_layer_wide_enough_for_a_team_of_threads_gives_what_one_thread_does(fused_steps, family):
    model, threads, results = packed(family, int8=True, intermediate_size=2048), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(in_steps(model))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results) and len(fused_steps) == 16


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss", "qwen3_5_text"])
@pytest.mark.parametrize("kv_bits", [8, 16, None])
def test_a_tokens_result_does_not_depend_on_how_many_share_its_pass(family, kv_bits):
    model = packed(family, int8=True, kv_bits=kv_bits)
    tokens = torch.randint(3, VOCAB, (1, 97), generator=torch.Generator().manual_seed(0))
    assert torch.equal(in_steps(model, tokens, [70, 17, 2, 8]), in_steps(model, tokens, [70] + [1] * 27))


def test_a_plain_forward_pass_and_autograd_are_never_fused(fused_steps):
    model = packed()
    logits(model)
    assert model(TOKENS, **{compat.CACHE_ARGUMENT: DynamicCache()}).logits.requires_grad
    assert not fused_steps


def _double(module, args, output):
    return output * 2


class OtherMLP(Qwen2MLP):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "hook": lambda layer: layer.mlp.up_proj.register_forward_hook(_double),
    "pre-hook": lambda layer: layer.mlp.act_fn.register_forward_pre_hook(lambda module, args: args[0] * 2),
    "wrapped": lambda layer: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj, torch.nn.Tanh())),
    "forward": lambda layer: setattr(layer.mlp, "forward", torch.tanh),
    "class": lambda layer: setattr(layer.mlp, "__class__", OtherMLP),
    "new norm": lambda layer: setattr(layer.input_layernorm.weight, "data", torch.full((64,), 2.0)),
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


@pytest.mark.parametrize("change", ["scaling", "hook"])
def test_a_change_between_two_tokens_or_two_layers_takes_effect(change):
    results = []
    for between_layers, fused in itertools.product((False, True), repeat=2):
        model, cache = packed() if fused else stock(packed()), DynamicCache()
        in_steps(model, TOKENS[:, :8], [8], cache)
        first, second = model.model.layers
        if between_layers:
            first.register_forward_hook(lambda *_, layer=second: CHANGES[change](layer) and None)
        else:
            CHANGES[change](second)
        results.append(in_steps(model, TOKENS[:, 8:], [1], cache))
    unchanged = relative_error(logits(packed())[:, 8:], results[0])
    assert max(relative_error(result, results[0]) for result in results[1:]) < 1e-5 < unchanged / 100


def test_bidirectional_attention_is_left_to_the_stock_layers():
    model = packed()
    causal, model.config.is_causal = logits(model), False
    assert (
        relative_error(in_steps(model, sizes=[9]), logits(model)) < 1e-5 < relative_error(causal, logits(model)) / 100
    )


QWEN2, _update = "transformers.models.qwen2.modeling_qwen2", DynamicLayer.update
PATCHES = {
    f"{QWEN2}.Qwen2MLP.forward": lambda mlp, x: x,
    f"{QWEN2}.apply_rotary_pos_emb": lambda queries, keys, *angles: (queries, keys),
    f"{QWEN2}.rotate_half": lambda x: x,
    "transformers.DynamicLayer.update": lambda layer, keys, values, *_, **__: _update(layer, keys, 2 * values),
}


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("patched", PATCHES)
def test_a_users_patch_of_the_models_code_takes_effect(monkeypatch, patched, int8):
    model = packed(int8=int8)
    before = in_steps(model)
    monkeypatch.setattr(patched, PATCHES[patched])
    expected = in_steps(stock(model))
    assert relative_error(in_steps(model), expected) < (0.03 if int8 else 1e-5) < relative_error(before, expected) / 5


def test_one_layer_of_a_class_is_proved_once_for_a_generation(monkeypatch):
    model, proofs, find_mismatch = packed(num_hidden_layers=3), [], preparing.find_mismatch
    monkeypatch.setattr(preparing, "find_mismatch", lambda *arguments: proofs.append(1) or find_mismatch(*arguments))
    state = torch.get_rng_state()
    for generations in (1, 2):
        model.generate(TOKENS, max_new_tokens=4)
        assert len(proofs) == generations
    assert torch.equal(state, torch.get_rng_state())


def test_the_log_says_once_why_a_layer_is_not_fused_and_so_does_the_summary(caplog):
    model = packed()
    fused_layer._log_once.cache_clear()
    model.model.layers[1].mlp.register_forward_hook(_double)
    model.generate(TOKENS, max_new_tokens=3)
    assert [record.message for record in caplog.records if record.name == "hf_lowbit"] == [
        "hf_lowbit runs a Qwen2DecoderLayer unfused, which is slower: mlp has a hook"
    ]
    assert summary(model).to_dict()["blocks"] == (
        {"name": "model.layers.0", "fused": True, "reason": None},
        {"name": "model.layers.1", "fused": False, "reason": "mlp has a hook"},
    )
    assert "1 of 2 blocks are fused" in repr(summary(model)) and "mlp has a hook" in repr(summary(model))


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
def test_nothing_keeps_a_model_or_its_old_weights_alive(family):
    model, cache = packed(family), DynamicCache()
    in_steps(model, cache=cache)
    gc.collect()
    gc.disable()
    try:
        layer = model.model.layers[0]
        old = [weakref.ref(t.untyped_storage()) for t in (layer.input_layernorm.weight, *layer.mlp.parameters())]
        layer.input_layernorm.weight.data, layer.mlp = torch.ones(64), torch.nn.Identity()
        assert not any(reference() is not None for reference in old)
        rest = [weakref.ref(tensor) for tensor in model.model.layers.parameters()]
        del model, layer
        assert not any(reference() is not None for reference in rest)
    finally:
        gc.enable()


def test_a_shallow_copy_of_a_layer_runs_its_own_parts():
    model = packed()
    in_steps(model)
    replica = model.model.layers[1] = model.model.layers[1]._replicate_for_data_parallel()
    replica.mlp = model.model.layers[0].mlp
    assert relative_error(in_steps(model), logits(stock(model))) < 1e-5


def test_casting_copying_and_pickling_after_a_call(fused_steps):
    model = packed()
    expected = in_steps(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert relative_error(in_steps(model.to(torch.float16)), expected) < 5e-3
    assert all(torch.equal(in_steps(other), expected) for other in copies)
    assert len(fused_steps) == 4 * 8


@torch.no_grad()
def test_a_layer_is_fused_under_either_name_of_the_cache(fused_steps):
    model, outputs = packed(), []
    inputs = model.model.embed_tokens(TOKENS[:1, :1])
    rotation = model.model.rotary_emb(inputs, torch.zeros(1, 1))
    for name in ("cache", "past_key_values"):
        fused_layer._note_cache(model, (inputs,), {name: (cache := DynamicCache())})
        outputs.append(model.model.layers[0](inputs, position_embeddings=rotation, **{name: cache}))
        assert cache.get_seq_length() == 1
    assert torch.equal(*outputs) and fused_steps == [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_patch_that_moves_a_layer_by_less_than_rounding_does_takes_effect(monkeypatch, fused_steps, dtype):
    model, forward = packed(dtype=dtype, int8=True), Qwen2MLP.forward
    in_steps(model)
    monkeypatch.setattr(Qwen2MLP, "forward", lambda mlp, x: 1.005 * forward(mlp, x))
    in_steps(model)
    assert len(fused_steps) == 8 and "patched" in summary(model).blocks[0].reason


def test_a_patch_of_torchs_attention_takes_effect_until_it_is_undone(monkeypatch, fused_steps):
    model, attend = packed(), torch.nn.functional.scaled_dot_product_attention
    before = in_steps(model)
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: 2 * attend(*a, **k))
        expected = logits(stock(model))
        assert max(relative_error(in_steps(model), expected), relative_error(logits(model), expected)) < 1e-5
    assert relative_error(before, expected) > 0.1
    assert torch.equal(in_steps(model), before) and len(fused_steps) == 16


def test_a_torch_function_mode_sees_attention():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 2 * result if function is torch.nn.functional.scaled_dot_product_attention else result

    model, plain = packed(), stock(packed())
    with Doubling():
        fused, unfused, expected = in_steps(model), logits(model), logits(plain)
    assert max(relative_error(fused, expected), relative_error(unfused, expected)) < 1e-5
    assert relative_error(logits(plain), expected) > 0.1
