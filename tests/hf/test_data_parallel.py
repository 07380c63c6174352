"""LoRA under DDP and FSDP2, on two gloo ranks, against one process. Run as a script, it is that launch."""

import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from tiny import TOKENS, relative_error, tiny_model
from torch.distributed.fsdp import fully_shard

from hf_lowbit import LowBitConfig, compat, quantize


def adapted():
    model = quantize(tiny_model(tie_word_embeddings=True), LowBitConfig(4, int8_activations=False))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))


def sharded():
    model = adapted()
    for part in (*model.base_model.model.model.layers, model):
        fully_shard(part, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    return model


def gradients(model, tokens):
    model(tokens, labels=tokens).loss.backward()
    return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters() if p.requires_grad]


def run_rank(rank, root):
    torch.distributed.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    models = [torch.nn.parallel.DistributedDataParallel(adapted()), *([sharded()] if compat.SHARDS_INTEGERS else [])]
    found = [gradients(model, TOKENS[rank : rank + 1]) for model in models]
    compat.pytorch.SHARDS_INTEGERS = False
    with pytest.raises(compat.UnsupportedVersion, match=r"FSDP2 on a packed model needs torch 2\.12"):
        sharded()
    torch.save(found, root / f"{rank}.pt")
    torch.distributed.barrier()


def test_two_ranks_give_the_gradients_of_one_process(tmp_path):
    path = os.pathsep.join(str(Path(__file__).parents[level]) for level in (1, 2))
    settings = {
        "PYTHONPATH": path,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | settings, check=True, timeout=120)
    expected = gradients(adapted(), TOKENS)
    for found in (*torch.load(tmp_path / "0.pt"), *torch.load(tmp_path / "1.pt")):
        assert max(relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-4


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
