import copy
import pickle

import pytest
import torch
from tiny import relative_error
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from hf_lowbit import LowBitConfig, backends, quantize
from hf_lowbit.nn import PackedModule

WRITTEN = "float layer again"


class StackOfExperts(nn.Module):
    def __init__(self, transposed):
        super().__init__()
        self.is_transposed = transposed
        self.weight = nn.Parameter(torch.randn(3, 64, 40) if transposed else torch.randn(3, 40, 64))


def packed(module, **fields):
    """The module packed, and the float values that its weight stands for."""
    quantize(nn.Sequential(module), LowBitConfig(8, int8_activations=False, **fields))
    return module, module.dequantized()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def no_dequantizing(monkeypatch):
    def start():
        monkeypatch.setattr(backends, "dequantize", lambda *_: pytest.fail("the weight was dequantized"))

    return start


READS = {
    "sum": lambda w: w.sum(0),
    "arithmetic": lambda w: 2 * w - w.abs(),
    "transpose": lambda w: w.T.contiguous(),
    "slice": lambda w: w[3:17, ::2] + 0,
    "rows": lambda w: w[torch.tensor([5, 1, 5])],
    "chunk": lambda w: w.chunk(2)[1].clone(),
    "reshape": lambda w: w.T.reshape(-1, 8) + 0,
    "flat part": lambda w: w.flatten()[64:].clone(),
    "cast": lambda w: w.to("cpu", torch.float64),
    "bits": lambda w: w.view(torch.int32) + 0,
    "cat": lambda w: torch.cat([w, w.detach()]),
    "data": lambda w: w.data.clone(),
    "numpy": lambda w: torch.from_numpy(w.numpy()),
    "list": lambda w: torch.tensor(w.tolist()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_gives_the_float_values_and_leaves_the_layer_packed(read, mode):
    layer, values = packed(nn.Linear(64, 40))
    with mode():
        assert torch.equal(read(layer.weight), read(values))
    assert isinstance(layer, PackedModule)


def test_it_describes_the_float_weight(no_dequantizing):
    layer, _ = packed(Conv1D(40, 64))
    no_dequantizing()
    weight = layer.to(torch.bfloat16).weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((64, 40), torch.bfloat16, "cpu")
    assert isinstance(weight, nn.Parameter) and not weight.requires_grad


PRODUCTS = {
    "linear": (lambda: nn.Linear(64, 40), lambda x, w: functional.linear(x, w, torch.ones(40))),
    "times the transpose": (lambda: nn.Linear(64, 40), lambda x, w: x @ w.T),
    "from the left": (lambda: nn.Linear(64, 40), lambda x, w: w @ x.mT),
    "square": (lambda: nn.Linear(64, 64), lambda x, w: torch.matmul(x, w.t())),
    "Conv1D": (lambda: Conv1D(40, 64), lambda x, w: torch.mm(x[0], w)),
    "one expert": (lambda: StackOfExperts(False), lambda x, w: functional.linear(x, w[2])),
    "one transposed expert": (lambda: StackOfExperts(True), lambda x, w: x @ w[torch.tensor(1)]),
    "every expert": (lambda: StackOfExperts(True), torch.bmm),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("make", "product"), PRODUCTS.values(), ids=PRODUCTS)
def test_products_run_on_the_packed_weight(make, product, mode, no_dequantizing):
    (module, values), inputs = packed(make()), torch.randn(3, 5, 64)
    inputs[1], inputs[2, 3] = 0, 0
    no_dequantizing()
    with mode():
        assert relative_error(product(inputs, module.weight), product(inputs, values)) < 1e-5


@pytest.mark.parametrize(("make", "product"), PRODUCTS.values(), ids=PRODUCTS)
def test_gradients_pass_through_products(make, product):
    module, values = packed(make())
    inputs = torch.randn(3, 5, 64).index_fill(1, torch.tensor([3]), 0).requires_grad_()
    ours, expected = (torch.autograd.grad(product(inputs, w).sum(), inputs)[0] for w in (module.weight, values))
    assert relative_error(ours, expected) < 1e-5


def test_a_square_weight_is_not_mistaken_for_its_transpose():
    (layer, values), inputs = packed(nn.Linear(64, 64)), torch.randn(5, 64)
    assert torch.equal(inputs @ layer.weight, inputs @ values)
    assert relative_error(functional.linear(inputs, layer.weight.T), inputs @ values) < 1e-5


def set_data(weight):
    weight.data = torch.ones(40, 64)


WRITES = {
    "add": lambda w: w.data.add_(torch.ones(40, 64)),
    "copy": lambda w: w.data.copy_(torch.ones(40, 64)),
    "row": lambda w: w.data[3].zero_(),
    "item": lambda w: w.data.__setitem__((slice(2, 9), 4), 7.0),
    "transposed": lambda w: w.data.T[5].fill_(2.0),
    "chunk": lambda w: w.data.chunk(2)[1].mul_(3),
    "out": lambda w: torch.add(torch.ones(40, 64), 1, out=w.data),
    "foreach": lambda w: torch._foreach_add_([w.data], 1.0),
    "init": lambda w: nn.init.constant_(w, 0.25),
    "data": set_data,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_makes_the_layer_float_and_is_exact(write, mode):
    layer, values = packed(nn.Linear(64, 40))
    write(values)
    with pytest.warns(UserWarning, match=WRITTEN), mode():
        write(layer.weight)
    assert type(layer) is nn.Linear
    assert torch.equal(layer.weight, values)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_a_copy_leaves_the_layer_alone(mode):
    layer, values = packed(nn.Linear(64, 40))
    with mode():
        layer.weight.double().zero_(), layer.weight.T.reshape(-1).zero_()
    assert isinstance(layer, PackedModule) and torch.equal(layer.weight, values)


def test_scaling_by_a_power_of_two_stays_packed():
    layer, values = packed(nn.Linear(64, 40))
    layer.weight.div_(8).mul_(2)
    assert isinstance(layer, PackedModule) and torch.equal(layer.weight, values / 4)
    portable, values = packed(nn.Linear(64, 40), portable=True)
    with pytest.warns(UserWarning, match=WRITTEN):
        portable.weight.div_(8)
    assert torch.equal(portable.weight, values / 8)


@pytest.mark.parametrize("ask", [lambda w: w.requires_grad_(), lambda w: setattr(w, "requires_grad", True)])
def test_asking_for_gradients_gives_a_weight_that_gets_them(ask):
    layer, _ = packed(nn.Linear(64, 40))
    layer.weight.requires_grad_(False)
    assert isinstance(layer, PackedModule)
    with pytest.warns(UserWarning, match=WRITTEN):
        ask(layer.weight)
    layer(torch.ones(64)).sum().backward()
    assert torch.equal(layer.weight.grad, torch.ones(40, 64))


def test_a_float_state_dict_is_loaded_and_not_skipped():
    (layer, _), other = packed(nn.Linear(64, 40)), nn.Linear(64, 40)
    with pytest.warns(UserWarning, match=WRITTEN):
        layer.load_state_dict(other.state_dict(), strict=False)
    assert torch.equal(layer.weight, other.weight)


def test_a_write_reaches_tied_layers():
    table, head = nn.Embedding(40, 64), nn.Linear(64, 40, bias=False)
    head.weight = table.weight
    quantize(nn.Sequential(table, head), LowBitConfig(8))
    with pytest.warns(UserWarning, match=WRITTEN):
        table.weight.data[0] = 1.0
    assert head.weight is table.weight and head.weight[0].eq(1).all()


@pytest.mark.parametrize("keep", [lambda w: w, lambda w: w.data, lambda w: w.detach()[2:9].T])
@pytest.mark.parametrize("written", [False, True])
def test_a_kept_weight_does_not_follow_its_replacement(keep, written):
    layer, values = packed(nn.Linear(64, 40))
    kept = keep(layer.weight)
    if written:
        with pytest.warns(UserWarning, match=WRITTEN):
            layer.weight.data.add_(1)
    layer.weight = nn.Parameter(torch.zeros(40, 64))
    assert torch.equal(kept + 0, keep(values + written))


@pytest.mark.parametrize("replacement", [lambda: nn.Linear(64, 40), lambda: packed(nn.Linear(64, 40))[0]])
def test_a_kept_weight_can_be_put_back(replacement):
    (layer, values), inputs = packed(nn.Linear(64, 40, bias=False)), torch.randn(5, 64)
    kept, layer.weight = layer.weight, replacement().weight
    assert not torch.equal(layer.weight + 0, values)
    layer.weight = kept
    assert relative_error(layer(inputs), inputs @ values.T) < 1e-5
    assert relative_error(copy.deepcopy(layer)(inputs), inputs @ values.T) < 1e-5


def test_two_layers_swap_their_weights():
    (first, first_values), (second, second_values) = packed(nn.Linear(64, 40)), packed(nn.Linear(64, 40))
    first.weight, second.weight = second.weight, first.weight
    assert torch.equal(first.dequantized(), second_values) and torch.equal(second.dequantized(), first_values)


def test_a_kept_weight_stays_with_the_layer_that_was_tied_to_it():
    table, head = nn.Embedding(40, 64), nn.Linear(64, 40, bias=False)
    head.weight = table.weight
    quantize(nn.Sequential(table, head), LowBitConfig(8))
    kept, head.weight = head.weight, nn.Parameter(torch.zeros(40, 64))
    with pytest.warns(UserWarning, match=WRITTEN):
        kept.data[0] = 1.0
    assert table.weight[0].eq(1).all() and head.weight.eq(0).all()


class Doubling(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


class ScaledEmbedding(nn.Embedding):
    def forward(self, input):
        return 3 * functional.embedding(input, self.weight)


def test_subclasses_keep_their_behaviour(no_dequantizing):
    (layer, weight), (table, rows) = packed(Doubling(64, 40, bias=False)), packed(ScaledEmbedding(40, 64))
    inputs, indices = torch.randn(5, 64), torch.tensor([[39, 0]])
    no_dequantizing()
    for one, other in ((layer, table), pickle.loads(pickle.dumps((layer, table)))):
        assert isinstance(one, Doubling) and isinstance(other, ScaledEmbedding)
        assert relative_error(one(inputs), 2 * inputs @ weight.T) < 1e-5
        assert relative_error(other(indices), 3 * rows[indices]) < 1e-5


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_multihead_attention_reads_its_projection(mode):
    attention, inputs = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(2, 5, 64)
    stock = copy.deepcopy(attention)
    _, stock.out_proj.weight.data = packed(attention.out_proj)
    with mode():
        assert relative_error(attention(inputs, inputs, inputs)[0], stock(inputs, inputs, inputs)[0]) < 1e-5
