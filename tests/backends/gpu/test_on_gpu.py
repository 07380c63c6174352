"""The tests of `make test-gpu`, which need a CUDA or ROCm GPU."""

import copy

import pytest
import torch
from conformance import Case, build, cases, check
from gpu_conformance import run_case
from tiny import TOKENS, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig, backends, formats, summary
from hf_lowbit.backends import RunOptions
from hf_lowbit.backends.bitblas.backend import BITBLAS
from hf_lowbit.backends.selection import BITBLAS as BITBLAS_BACKEND
from hf_lowbit.backends.triton.backend import gpu_of, triton_routes
from hf_lowbit.backends.triton.dispatch import BATCH, DECODE, DENSE
from hf_lowbit.formats.scheme import WIDTHS, Scheme
from hf_lowbit.methods import quantize_weight
from hf_lowbit.recipe import packing

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
    # A fallback would let a test pass on another back end.
    pytest.mark.filterwarnings("error:hf_lowbit"),
]

DEVICE = torch.device("cuda", 0)
RUN = RunOptions("triton")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = list(cases())


def has_bitblas():
    return backends.first_for([gpu_of(DEVICE)], 4) is BITBLAS_BACKEND


def load_on(device, folder, **fields):
    config = LowBitConfig(**{"compute_dtype": "float16"} | fields)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=str(device))


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("stride", [43, pytest.param(1, marks=pytest.mark.slow)])
def test_conformance(bits, stride):
    """Each case compiles kernels of its own, hence a sample. A prime stride meets every shape, dtype and form."""
    for case in (case for case in CASES[::stride] if case.bits == bits):
        run_case(case, triton_routes(gpu_of(DEVICE), case.dtype).possible, DEVICE)


@pytest.mark.parametrize("bits", [2, 4])
def test_bitblas_conformance(bits):
    if not has_bitblas():
        pytest.skip(backends.diagnose()[0][1])
    for rows, extreme in ((1, False), (2, True), (7, False), (130, False)):
        case = Case(bits, 32, False, torch.float16, rows, 100, 576, extreme)
        run_case(case, (BITBLAS, DECODE, BATCH, DENSE), DEVICE, repacked=True)


@pytest.mark.parametrize("rows", [1, 16, 40, 128, 300])
def test_a_large_layer_is_right_and_the_same_every_time(rows):
    inputs, weight, bias = build(Case(4, 64, False, torch.float16, rows, 1024, 11008), DEVICE)
    first = backends.matmul(inputs, weight, bias, RUN)
    assert relative_error(first, backends.matmul(inputs.float(), weight, bias, RunOptions("reference"))) < 2e-3
    for _ in range(300):
        # Other inputs in between, or a stale partial sum would hold the right value.
        backends.matmul(-inputs, weight, bias, RUN)
        assert torch.equal(backends.matmul(inputs, weight, bias, RUN), first)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_cuda_graph_captures_it(rows):
    """Capturing fails on any synchronisation, and misses any launch that is not on the current stream."""
    inputs, weight, bias = build(Case(4, 32, False, torch.float16, rows, 100, 576), DEVICE)
    held, graph = backends.adopt(weight, inputs.dtype, RunOptions(), may_repack=True), torch.cuda.CUDAGraph()
    backends.matmul(inputs, held, bias, RunOptions())
    with torch.cuda.graph(graph):
        outputs = backends.matmul(inputs, held, bias, RunOptions())
    for _ in range(2):
        inputs.normal_()
        graph.replay()
        check(outputs, inputs, weight, bias, operand_dtype=torch.float16)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    inputs, weight, bias = build(Case(4, 32, False, torch.float16, 1, 100, 576), "cuda:1")
    held = backends.adopt(weight, inputs.dtype, RunOptions(), may_repack=True)
    check(backends.matmul(inputs, held, bias, RunOptions()), inputs, weight, bias, operand_dtype=torch.float16)
    assert torch.cuda.current_device() == 0


def test_experts_and_lookups_do_not_stall_the_host():
    stack = quantize_weight(torch.randn(4, 96, 1024, device=DEVICE), Scheme.for_shape((4, 96, 1024), 4))
    inputs, chosen = torch.randn(3, 1024, device=DEVICE), torch.tensor([3, 0, 3], device=DEVICE)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            routed = backends.routed_matmul(inputs, chosen, stack, RUN)
            rows = backends.lookup(chosen, stack.expert(1), torch.float32, RUN)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    matrices = formats.dequantize(stack)
    assert relative_error(routed, (matrices[chosen] * inputs[:, None]).sum(-1)) < 1e-5
    assert relative_error(rows, matrices[1][chosen]) < 1e-5


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_quantizing_moving_and_saving(model_type, tmp_path, monkeypatch):
    devices, quantize = set(), packing.quantize_weight
    monkeypatch.setattr(packing, "quantize_weight", lambda w, *rest: devices.add(w.device) or quantize(w, *rest))
    model = load_on(DEVICE, saved(tiny_model(model_type, num_hidden_layers=1), tmp_path / "float"))
    assert devices == {DEVICE}
    before, on_gpu = copy.deepcopy(model.state_dict()), logits(model, TOKENS.to(DEVICE)).cpu()
    reference = load_on("cpu", saved(model, tmp_path / "packed"), backend="reference", compute_dtype="float32")
    assert relative_error(on_gpu, logits(reference)) < 5e-3
    assert {layer.backend for layer in summary(model.cpu()).layers if layer.bits} == {"cpu"}
    assert all(torch.equal(value.cpu(), model.state_dict()[key]) for key, value in before.items())
    assert torch.equal(logits(model.to(DEVICE), TOKENS.to(DEVICE)).cpu(), on_gpu)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_real_generation(dtype):
    model, tokenizer = load_on(DEVICE, MODEL, compute_dtype=dtype), AutoTokenizer.from_pretrained(MODEL)
    expected = BITBLAS_BACKEND.name if has_bitblas() and dtype == "float16" else "triton"
    assert {layer.backend for layer in summary(model).layers if "_proj" in layer.name} == {expected}
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
    # A static cache has Transformers compile the model and replay it from CUDA graphs.
    for cache in (None, "static") if dtype == "float16" else (None,):
        tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False, cache_implementation=cache)
        assert "Paris" in tokenizer.decode(tokens[0])
