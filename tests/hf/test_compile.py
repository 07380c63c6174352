import pytest
import torch
from architectures import TEXT, build
from tiny import load, relative_error, saved
from transformers import CompileConfig

from hf_lowbit.backends import ops
from hf_lowbit.backends.grouped import grouped_matmul_op
from hf_lowbit.formats.descriptor import descriptor_of
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.methods import quantize_weight


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        ("llama", "aot_eager"),
        pytest.param("gpt2", "aot_eager", marks=pytest.mark.slow),
        ("mixtral", "aot_eager"),
        pytest.param("llama", "inductor", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "inductor", marks=pytest.mark.slow),
    ],
)
def test_a_full_graph_with_a_static_cache_gives_the_same_tokens(tmp_path, model_type, backend):
    model = load(saved(build(model_type)[0], tmp_path), kv_bits=None)  # as a static cache has
    options = dict(max_new_tokens=8, min_new_tokens=8, do_sample=False, attention_mask=torch.ones_like(TEXT))
    expected = model.generate(TEXT, **options)
    graphs = []

    def noting(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    config = CompileConfig(fullgraph=True, backend=noting, mode=None)
    config._compile_all_devices = True  # Transformers otherwise compiles only on an accelerator
    assert torch.equal(model.generate(TEXT, cache_implementation="static", compile_config=config, **options), expected)
    assert graphs and all("hf_lowbit.matmul" in graph for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_compiled_backward_pass(tmp_path, model_type):
    model = load(saved(build(model_type, num_hidden_layers=1)[0], tmp_path))
    embeddings = torch.randn(1, 5, 128, requires_grad=True)
    ours, expected = (
        torch.autograd.grad(m(inputs_embeds=embeddings, use_cache=False).logits.square().sum(), embeddings)[0]
        for m in (torch.compile(model, fullgraph=True, backend="aot_eager"), model)
    )
    assert relative_error(ours, expected) < 1e-4


@pytest.mark.parametrize("portable", [False, True])
def test_the_operators_pass_opcheck(portable):
    torch.manual_seed(0)
    scheme, data, columns, _ = quantize_weight(torch.randn(40, 72), Scheme.for_shape((40, 72), 4, portable=portable))
    inputs, bias = torch.randn(2, 3, 72, requires_grad=True), torch.randn(40, requires_grad=True)
    torch.library.opcheck(ops.matmul_op, (inputs, data, columns, bias, descriptor_of(scheme), "auto", True, "stored"))
    torch.library.opcheck(
        ops.lookup_op, (torch.tensor([[1, 39]]), data, columns, descriptor_of(scheme), torch.float32, "auto", "stored")
    )
    torch.library.opcheck(ops.dequantize_op, (data, columns, descriptor_of(scheme), torch.bfloat16, "stored"))
    shape = (3, 40, 72)
    scheme, data, columns, _ = quantize_weight(torch.randn(shape), Scheme.for_shape(shape, 4, portable=portable))
    rows, experts = torch.randn(4, 72, requires_grad=True), torch.tensor([0, 2, 2, 3])
    torch.library.opcheck(grouped_matmul_op, (rows, experts, data, columns, descriptor_of(scheme), "auto", True))
