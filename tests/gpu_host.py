"""What the tests of `make test-gpu` share. In a rehearsal they run small, on a CPU, under Triton's interpreter."""

import os

import pytest
import torch
from gpu_run import REHEARSAL_VARIABLE
from transformers import AutoConfig, AutoModelForCausalLM

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.nn import PackedModule

HAS_GPU = torch.cuda.is_available()
CAN_RUN = HAS_GPU or REHEARSAL_VARIABLE in os.environ
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
RUN = RunOptions("triton")
MARKS = [
    pytest.mark.gpu,
    pytest.mark.skipif(not CAN_RUN, reason="torch sees no GPU"),
    # A fallback would let a test pass on another back end. A checkout need not have built the core.
    pytest.mark.filterwarnings("error:hf_lowbit", "ignore:hf_lowbit's CPU core"),
]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="a CPU cannot rehearse it")

OPERATOR_SCHEMES = [Scheme.for_shape((100, 576), bits) for bits in (2, 4)] + [
    Scheme.for_shape(shape, 4) for shape in ((4096, 4096), (14336, 4096), (4096, 14336))
]
"""The layers whose BitBLAS operators `make gpu-operators` builds."""


def sized(real, rehearsed):
    return real if HAS_GPU else rehearsed


def llama(layers, dtype):
    """Random weights at Llama-3-8B's shape, the same at every call."""
    real = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    small = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=2)
    fields = sized(
        real | dict(vocab_size=128256, num_hidden_layers=layers), small | dict(vocab_size=64, num_hidden_layers=1)
    )
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **fields), dtype=dtype).eval()


def run_on(model, backend):
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.run_options = RunOptions(backend)
    return model


def require_operator(scheme):
    if refusal := backends.named("bitblas").refusal(scheme, DEVICE, torch.float16):
        pytest.skip(f"{refusal} (see `make gpu-operators`)")
