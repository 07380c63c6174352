"""The BitBLAS back end against the real package: its repacking, its definition of the product, and its models."""

import copy
import io
import pickle

import numpy
import pytest
import torch
from conformance import Case, build, check
from gpu_conformance import run_case, run_route
from safetensors.torch import load_file
from tiny import TOKENS, load, logits, relative_error, saved, tiny_model
from torch import nn

from hf_lowbit import LowBitConfig, backends, formats, quantize, summary
from hf_lowbit.backends import stored
from hf_lowbit.backends.base import BackendFailure
from hf_lowbit.backends.bitblas.backend import BITBLAS, Operator
from hf_lowbit.backends.bitblas.layout import LAYOUT, operands, padded_shape
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.tiles import unpack
from hf_lowbit.formats.weight import PackedWeight


@pytest.mark.parametrize("bits", [2, 4])
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, -1])
def test_repacking_restores_any_bytes(bits, group_size, monkeypatch):
    monkeypatch.setattr(formats.weight, "CPU_STRIP_WEIGHTS", 16 * 1024)
    for shape in [(5, 7), (100, 576), (128, 256), (130, 1100)]:
        scheme = Scheme.for_shape(shape, bits, group_size)
        weight = PackedWeight.empty(scheme._replace(rotation=0, code="affine") if shape[0] == 100 else scheme, "cpu")
        weight.data.random_(-128, 128)
        padded, repacked = padded_shape(weight.scheme), LAYOUT.repack(weight)
        assert torch.equal(stored(repacked).data, weight.data)
        # Its kernels check no bounds.
        assert padded.in_features % 256 == padded.out_features % 128 == padded.in_features % padded.group_size == 0
        assert not operands(repacked.data, padded).scales[weight.scheme.tiles * 16 :].any()


@pytest.mark.parametrize("bits", [2, 4])
def test_repacking_equals_transform_weight(bits, real_bitblas):
    _, weight, _ = build(Case(bits, 32, False, torch.float16, 1, 100, 200))
    shape, (codes, _) = padded_shape(weight.scheme), unpack(weight.data, weight.scheme)
    padded = nn.functional.pad(codes, (0, shape.in_features - codes.shape[1], 0, shape.out_features - len(codes)))
    expected = real_bitblas("transform_weight", shape, padded.numpy().astype(numpy.int8))
    assert numpy.array_equal(operands(LAYOUT.repack(weight).data, shape).codes.numpy(), expected)


@pytest.mark.parametrize(
    "case",
    [
        Case(4, 32, False, torch.float16, 1, 100, 576),
        Case(2, 32, False, torch.float16, 3, 33, 200),
        Case(4, 64, True, torch.float16, 2, 130, 256),
        Case(2, -1, False, torch.float16, 1, 17, 300),
        Case(4, 32, False, torch.float16, 2, 20, 256, extreme=True),
        Case(4, 32, True, torch.float16, 1, 100, 576, affine="affine"),
        Case(2, 32, True, torch.float16, 1, 33, 200, affine="ordered_affine"),
    ],
)
def test_its_definition_of_the_product_gives_the_reference(case, bitblas_gpu):
    run_case(case, [BITBLAS], repacked=True)
    assert bitblas_gpu.calls == [case.rows]


def test_small_and_large_inputs_keep_their_precision(bitblas_gpu):
    _, weight, _ = build(Case(4, 32, False, torch.float16, 1, 20, 256))
    # Under these column scales the first row is subnormal in float16, and the second would vanish.
    weight.columns.view(torch.bfloat16).mul_(2**-7)
    weight.data.view(-1, weight.scheme.group_bytes)[:, :32].view(torch.float16).mul_(2**7)
    # Larger inputs would take the true outputs past float16's range.
    normal = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    inputs = (normal * torch.tensor([[1e-3], [1e-4], [3e3]])).half()
    actual = run_route(BITBLAS, inputs, LAYOUT.repack(weight), None)
    expected = inputs.double() @ formats.dequantize(weight).double().T
    assert max(relative_error(*pair) for pair in zip(actual, expected, strict=True)) < 1e-3


def test_a_model_gets_it_with_no_further_argument(bitblas_gpu, pretend, tmp_path):
    fields = dict(hidden_size=64, intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1, vocab_size=64)
    source, token = saved(tiny_model(**fields, tie_word_embeddings=True), tmp_path / "float"), TOKENS[:1, :1] % 64
    model = load(source, compute_dtype="float16", codebook="grid")  # the pretended GPU is a CPU to the planner
    layers = {layer.name.rpartition(".")[2]: layer for layer in summary(model).layers}
    assert layers.pop("embed_tokens").backend == "triton"
    assert {layer.backend for layer in layers.values()} == {"bitblas"}
    assert layers["q_proj"].dispatch == "rows 1 bitblas, 2-128 batch, 129+ dense (default)"
    assert len(bitblas_gpu.built) == 1
    bitblas_gpu.calls.clear()
    actual, count = logits(model, token), model.num_parameters()
    assert bitblas_gpu.calls == [1] * 7
    written = load_file(saved(model, tmp_path / "packed") / "model.safetensors")
    assert load(tmp_path / "packed", compute_dtype="float16", backend="bitblas").model.layers[0].mlp.up_proj.is_repacked
    assert len(bitblas_gpu.built) == 1

    pretend(None)
    on_cpu = load(source, compute_dtype="float16", codebook="grid", int8_activations=False)
    assert relative_error(actual, logits(on_cpu, token)) < 4e-3
    assert count == on_cpu.num_parameters()
    expected = load_file(saved(on_cpu, tmp_path / "from_cpu") / "model.safetensors")
    assert written.keys() == expected.keys() and all(torch.equal(written[key], expected[key]) for key in expected)


@pytest.mark.parametrize("while_loading", [True, False])
def test_a_model_that_asks_for_it_can_run_before_it_is_repacked(bitblas_gpu, tmp_path, while_loading):
    sizes = dict(hidden_size=64, intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1, vocab_size=64)
    model, batches = tiny_model(**sizes), [torch.arange(64)[None]]
    fields = dict(backend="bitblas", compute_dtype="float16", calibration=batches, modules_to_not_convert=["self_attn"])
    model = load(saved(model, tmp_path), **fields) if while_loading else quantize(model, LowBitConfig(**fields))
    assert model.config.quantization_config.record.calibrated and model.model.layers[0].mlp.up_proj.is_repacked
    assert [layer.backend for layer in summary(model).layers if layer.bits and layer.bits > 4] == ["triton"] * 2


def stack_of_layers(*widths, **fields):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(width, 40) for width in widths or [96])).half()
    return quantize(layers, LowBitConfig(**fields))


def same_state(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@pytest.fixture
def pair(bitblas_gpu, pretend):
    """The same layer as a CPU holds it and as BitBLAS does."""
    pretend(None)
    plain = stack_of_layers()
    pretend((8, 0))
    return plain, stack_of_layers()


def test_it_keeps_one_copy_and_gives_back_the_stored_bytes(pair):
    plain, model = pair
    layer = model[0]
    assert layer.is_repacked and not plain[0].is_repacked
    tensors = [*layer.parameters(), *layer.buffers(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(t.untyped_storage().nbytes() for t in tensors) == padded_shape(layer.packed().scheme).nbytes + 2 * (
        96 + 40
    )
    twin, unpickled = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert all(same_state(other, plain) for other in (model, twin, unpickled, loaded))
    assert twin[0].is_repacked and twin[0].weight_packed.data_ptr() != layer.weight_packed.data_ptr()
    assert torch.equal(unpickled[0].weight_packed, plain[0].weight_packed)
    assert summary(unpickled).layers[0].backend == "triton" and unpickled.to("cpu")[0].is_repacked
    assert torch.equal(layer.weight + 0, plain[0].weight + 0)
    assert layer.is_repacked


def test_moves_and_casts_change_the_layout_and_nothing_else(pair, pretend):
    plain, model = pair
    parameter, moved = model[0].weight_packed, []
    assert model.half()[0].is_repacked and not model.bfloat16()[0].is_repacked
    assert model.half()[0].is_repacked and model[0].weight_packed is parameter
    # What another device would be handed.
    copy.deepcopy(model)._apply(lambda tensor: moved.append(tensor.clone()) or tensor.to("meta"))
    assert next(t for t in moved if t.dtype == torch.int8 and t.numel()).equal(plain[0].weight_packed)
    pretend(None)
    assert torch.equal(model.cpu()[0].weight_packed, plain[0].weight_packed)
    assert summary(model).layers[0].backend == "cpu"
    pretend((8, 0))
    with torch.inference_mode():
        assert plain.to("cpu")[0].is_repacked and not plain[0].weight_packed.is_inference()


def test_loading_a_state_dict(pair):
    plain, model = pair
    plain[0].weight_packed.data = plain[0].weight_packed.flip(0)
    model.load_state_dict(plain.state_dict())
    assert model[0].is_repacked and same_state(model, plain)


def test_other_dtypes_gradients_and_compiling_on_a_repacked_layer(pair, bitblas_gpu):
    plain, model = pair
    inputs, weight, bias = torch.randn(1, 96), plain[0].packed(), plain[0].bias.detach()
    with torch.no_grad():
        check(model(inputs), inputs, weight, bias)
        check(backends.matmul(inputs, model[0].packed(), bias, backends.RunOptions("reference")), inputs, weight, bias)
    bitblas_gpu.calls.clear()
    half = inputs.half().requires_grad_()
    outputs = torch.compile(model, fullgraph=True, backend="aot_eager")(half)
    check(outputs.detach(), half.detach(), weight, bias, operand_dtype=torch.float16)
    outputs.sum().backward()
    assert bitblas_gpu.calls == [1]
    assert relative_error(half.grad[0], formats.dequantize(weight).sum(0)) < 2e-3


FAULTS = {
    "never ran": (lambda result: result[:0], "disagrees with the reference"),
    "wrong": (lambda result: numpy.roll(result, 1, axis=1), "disagrees with the reference"),
    "wrong for batches": (lambda result: result * len(result), "disagrees with the reference"),
    "overruns": (lambda result: numpy.concatenate([result, result[:1]]), "writes past its output"),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_faulty_operator_never_serves(fault, reason, bitblas_gpu):
    bitblas_gpu.fault = fault
    with pytest.raises(BackendFailure, match=f"backend='bitblas' failed on a 4-bit layer of 40 x 96.*{reason}"):
        stack_of_layers(backend="bitblas")
    with pytest.warns(UserWarning, match=reason) as caught:
        model = stack_of_layers(96, 64)
    assert len(caught) == 1 and not any(layer.is_repacked for layer in model)
    assert all(layer.backend == "triton" and reason in layer.reason for layer in summary(model).layers)


def test_an_operator_that_reads_past_its_inputs_never_serves(bitblas_gpu, monkeypatch):
    call = Operator.__call__

    def overread(self, inputs, data, products, stream):
        call(self, inputs, data, products, stream)
        products[0] += 0 * inputs.as_strided((1,), (1,), inputs.numel())

    monkeypatch.setattr(Operator, "__call__", overread)
    with pytest.raises(BackendFailure, match="disagrees with the reference"):
        stack_of_layers(backend="bitblas")


def test_weights_too_large_for_float16_products_go_to_triton(bitblas_gpu):
    def large(**fields):
        layers = nn.Sequential(nn.Linear(64, 40)).half()
        layers[0].weight.data[3] = 3e4
        return quantize(layers, LowBitConfig(portable=True, **fields))

    assert summary(large()).layers[0].backend == "triton"
    with pytest.raises(ValueError, match="too large for float16"):
        large(backend="bitblas")


def test_by_name_it_refuses_what_it_cannot_run(bitblas_gpu):
    with pytest.raises(ValueError, match=r"0: backend='bitblas' cannot run a 3-bit layer.*2 and 4 bits"):
        stack_of_layers(bits=3, backend="bitblas")
    with pytest.raises(ValueError, match="float16, not bfloat16"):
        stack_of_layers(compute_dtype="bfloat16", backend="bitblas")
    assert not bitblas_gpu.built
