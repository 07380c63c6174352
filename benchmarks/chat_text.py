"""Conversations to measure on, written by a model: python benchmarks/chat_text.py chat.txt

The writer should be another model than the one measured, which would find its own text too easy.
"""

import argparse
import itertools
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_lowbit import LowBitConfig

REQUESTS = (
    "Explain {} to a child.",
    "What do people most often get wrong about {}?",
    "Write a short email to a colleague about {}.",
    "Give me three practical tips on {}, with a reason for each.",
    "Write a poem about {}.",
    "Ask me two quiz questions on {}, then answer them.",
)
TOPICS = (
    *("compound interest", "vaccines", "baking bread", "the Roman Empire", "sorting a list in Python"),
    *("learning Spanish", "black holes", "renting a flat", "long division", "training for a marathon"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=LowBitConfig(bits=8))
    questions = [request.format(topic) for request, topic in itertools.product(REQUESTS, TOPICS)]
    torch.manual_seed(args.seed)
    chats = [[{"role": "user", "content": questions[index]}] for index in torch.randperm(len(questions))]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=160, do_sample=True, temperature=0.7)
    answers = tokenizer.batch_decode(tokens[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    finished = [[*chat, {"role": "assistant", "content": answer}] for chat, answer in zip(chats, answers, strict=True)]
    # One system message for all, since a text that repeats is too easy as well.
    args.out.write_text(tokenizer.apply_chat_template([*itertools.chain(*finished)], tokenize=False), "utf-8")


if __name__ == "__main__":
    main()
