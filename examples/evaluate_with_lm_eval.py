"""Scores a quantized model and its float self with lm-eval (`pip install lm-eval`), on a small task defined here.

For a standard benchmark, pass its name instead, as in `tasks=["arc_easy"]`.
"""

import lm_eval
import torch
from datasets import Dataset, DatasetDict
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Egypt": "Cairo",
    "Canada": "Ottawa",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Australia": "Canberra",
}


def capitals_task():
    rows = [{"country": country, "answer": index} for index, country in enumerate(CAPITALS)]
    return {
        "task": "capitals",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": list(CAPITALS.values()),
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }


tokenizer = AutoTokenizer.from_pretrained(NAME)
for label, options in {"float32": {"dtype": torch.float32}, "4 bits": {"quantization_config": LowBitConfig(4)}}.items():
    model = AutoModelForCausalLM.from_pretrained(NAME, **options)
    report = lm_eval.simple_evaluate(HFLM(model, tokenizer=tokenizer, batch_size=8), tasks=[capitals_task()])
    print(f"{label}: accuracy {report['results']['capitals']['acc,none']:.2f}")
