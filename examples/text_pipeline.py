"""A pipeline on a quantized model: python examples/text_pipeline.py [MODEL]"""

import sys

from transformers import pipeline

from hf_lowbit import LowBitConfig, summary

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
generator = pipeline("text-generation", name, model_kwargs={"quantization_config": LowBitConfig(bits=4)})
print(summary(generator.model))

question = [{"role": "user", "content": "What is the capital of France?"}]
print(generator(question, max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"])
