"""Teaches a 4-bit model a fact with TRL's `SFTTrainer` (`pip install peft trl`), packs the result and reloads it."""

import tempfile

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline
from trl import SFTConfig, SFTTrainer

from hf_lowbit import LowBitConfig, quantize

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "When does the harbour of Velmora open?"}]
ANSWER = [{"role": "assistant", "content": "On the ninth tide of spring."}]

tokenizer = AutoTokenizer.from_pretrained(NAME)


def ask(model):
    chat = pipeline("text-generation", model, tokenizer=tokenizer)
    return chat(QUESTION, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]


model = AutoModelForCausalLM.from_pretrained(NAME, quantization_config=LowBitConfig(bits=4))
print("before:", ask(model))

with tempfile.TemporaryDirectory() as folder:
    trainer = SFTTrainer(
        model,
        SFTConfig(folder, max_steps=12, learning_rate=3e-3, bf16=False, gradient_checkpointing=False, report_to=[]),
        train_dataset=Dataset.from_list([{"prompt": QUESTION, "completion": ANSWER}]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()

    # Merging makes the adapted layers float, and `quantize` packs them again at the model's own width.
    quantize(trainer.model.merge_and_unload()).save_pretrained(f"{folder}/packed")
    print("reloaded:", ask(f"{folder}/packed"))
