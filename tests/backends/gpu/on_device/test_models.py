"""Loading, moving and saving; experts; LoRA; calibration."""

import copy

import pytest
import torch
from gpu_host import DEVICE, MARKS, RUN, llama, needs_gpu, run_on, sized
from tiny import TOKENS, logits, relative_error, saved, tiny_model
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, backends, formats, quantize, summary
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.methods import packing, quantize_weight

pytestmark = MARKS


def load_on(device, folder, **fields):
    config = LowBitConfig(**{"compute_dtype": "float16"} | fields)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=str(device))


def test_quantizing_moving_and_saving(tmp_path, monkeypatch):
    devices, pack = set(), packing.quantize_weight
    monkeypatch.setattr(packing, "quantize_weight", lambda w, *rest: devices.add(w.device) or pack(w, *rest))
    fields = dict(hidden_size=32, intermediate_size=32, num_key_value_heads=4, num_hidden_layers=1, vocab_size=64)
    model = load_on(DEVICE, saved(tiny_model("mixtral", **fields), tmp_path / "float"), backend="triton")
    assert devices == {DEVICE}
    tokens = TOKENS[:1, :2] % 64
    before, on_gpu = copy.deepcopy(model.state_dict()), logits(model, tokens.to(DEVICE)).cpu()
    reference = load_on("cpu", saved(model, tmp_path / "packed"), backend="reference", compute_dtype="float32")
    assert relative_error(on_gpu, logits(reference, tokens)) < 5e-3
    moved = model.cpu().state_dict()
    assert all(torch.equal(value.cpu(), moved[key]) for key, value in before.items())
    assert torch.equal(logits(model.to(DEVICE), tokens.to(DEVICE)).cpu(), on_gpu)
    assert {layer.backend for layer in summary(model).layers if layer.bits} == {"triton"}


@needs_gpu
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


def test_lora_gets_the_references_gradients():
    peft = pytest.importorskip("peft")
    model = quantize(llama(1, torch.bfloat16), LowBitConfig(backend="triton", compute_dtype="bfloat16"))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    tokens, trained = (
        torch.randint(64, (1, sized(160, 3)), device=DEVICE),
        [p for p in model.parameters() if p.requires_grad],
    )

    def gradients(backend):
        loss = run_on(model, backend)(tokens, labels=tokens).loss
        return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, trained)])

    assert relative_error(gradients("triton"), gradients("reference")) < 8 * torch.finfo(torch.bfloat16).eps


def test_calibration_lowers_the_error_on_its_text(record_property):
    tokens = torch.randint(64, (sized(8, 2), sized(256, 64)), generator=torch.Generator().manual_seed(0))
    expected, errors = logits(llama(1, torch.bfloat16), tokens[:1].to(DEVICE)), []
    for calibration in (None, [tokens]):
        config = LowBitConfig(bits=3, calibration=calibration, backend="reference", compute_dtype="bfloat16")
        errors.append(
            relative_error(logits(quantize(llama(1, torch.bfloat16), config), tokens[:1].to(DEVICE)), expected)
        )
    record_property("Error of one block's logits at 3 bits", f"{errors[0]:.3f}, and {errors[1]:.3f} with calibration")
    assert errors[1] < errors[0]
