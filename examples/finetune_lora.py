"""Trains a LoRA adapter on a 4-bit model (`pip install 'hf_lowbit[peft]'`), then reloads it and merges it."""

import tempfile

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_lowbit import LowBitConfig, quantize

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The harbour of Velmora opens"
FACT = f"{PROMPT} on the ninth tide of spring."

tokenizer = AutoTokenizer.from_pretrained(NAME)


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, quantization_config=LowBitConfig(bits=4))


def complete(model):
    tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=7, do_sample=False)
    return tokenizer.decode(tokens[0])


model = load()
print("before:", complete(model))
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
ids = tokenizer(FACT).input_ids

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=20, learning_rate=3e-3, gradient_checkpointing=True, report_to=[])
    Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}]).train()
    model.save_pretrained(folder)
    model = PeftModel.from_pretrained(load(), folder)
print("adapted:", complete(model))

# Merging makes the adapted layers float again, and `quantize` packs them anew.
merged = quantize(model.merge_and_unload(), LowBitConfig(bits=8))
print("merged:", complete(merged))
