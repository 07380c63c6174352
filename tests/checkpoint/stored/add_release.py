"""Writes what users store beside checkpoints: `PYTHONPATH=tests python tests/checkpoint/stored/add_release.py COMMIT`.

Run it once for each release, with that release's code. Its files are never written again.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tiny import TOKENS, load, logits, saved, tiny_model

from hf_lowbit import LowBitConfig, plan, quantize

BASE = Path(__file__).with_name("v1") / "mixed"
CARD_EDITS = {
    "---\n\n": "---\n\nA note above.\n\n",
    "tags:\n": "# checked in December\nlanguage: no\ntags:\n- mine # keep\n",
    "\n## ": "\nA note inside.\n\n## ",
}


def state_dict(folder):
    model = quantize(tiny_model("mixtral", num_hidden_layers=1), LowBitConfig(int8_activations=False))
    torch.save(model.state_dict(), folder / "state_dict.pt")
    return logits(model)


def adapter(folder):
    torch.manual_seed(0)
    lora = LoraConfig(r=2, target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    model = get_peft_model(load(BASE, int8_activations=False), lora).eval()
    model.peft_config["default"].base_model_name_or_path = "v1/mixed"
    model.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink()
    return logits(model)


def pickled(folder):
    model = tiny_model("qwen2", num_hidden_layers=1, tie_word_embeddings=True)
    model = quantize(model, LowBitConfig(int8_activations=False))
    whisper = transformers.WhisperConfig(
        **dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2),
        **dict(encoder_ffn_dim=32, decoder_ffn_dim=32, max_source_positions=4, max_target_positions=4, num_mel_bins=4),
        **dict(vocab_size=16, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1),
    )
    speech = quantize(transformers.WhisperForConditionalGeneration(whisper).eval().bfloat16())
    stored = {"model": model, "speech": speech, "plan": plan(model.config, hardware="T4"), "config": LowBitConfig(3)}
    torch.save(stored, folder / "pickled.pt")
    return logits(model)


def card(folder):
    with tempfile.TemporaryDirectory() as scratch:
        saved(tiny_model(), Path(scratch, "float"))
        subprocess.run([sys.executable, "-m", "hf_lowbit", "quantize", "float", "packed"], cwd=scratch, check=True)
        text = Path(scratch, "packed", "README.md").read_text()
    for old, new in CARD_EDITS.items():
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "card.md").write_text(f"{text}\nA note below.\n")


def main(release):
    folder = Path(__file__).with_name("releases") / release
    folder.mkdir(parents=True)
    expected = {write.__name__: write(folder)[:1].contiguous() for write in (state_dict, adapter, pickled)}
    metadata = {"transformers": transformers.__version__}
    save_file({"tokens": TOKENS[:1].contiguous(), **expected}, folder / "expected.safetensors", metadata)
    card(folder)


if __name__ == "__main__":
    main(sys.argv[1])
