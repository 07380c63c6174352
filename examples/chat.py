"""Quantize a model while it loads, and chat with it: python examples/chat.py [MODEL]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from hf_lowbit import LowBitConfig

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=LowBitConfig(bits=4))
tokenizer = AutoTokenizer.from_pretrained(name)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

print("Type a message. Ctrl-D ends the chat.")
messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    answer = model.generate(**inputs, max_new_tokens=128, streamer=streamer)[0, inputs["input_ids"].shape[1] :]
    messages.append({"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)})
