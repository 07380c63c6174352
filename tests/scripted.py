"""A tiny checkpoint that recites a script, and a server for it in this process."""

import argparse
import contextlib
import itertools
import json
import threading

import torch
from starlette.testclient import TestClient
from tiny import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit_cli import add_commands
from hf_lowbit_cli.commands.serve import application

CONTROLS = ["<unk>", "<s>", "</s>", "<|end|>", "<|eot|>"]
LETTERS = list("A: 42xyzpq\ufeff\r\n")
VOCABULARY = {token: index for index, token in enumerate(CONTROLS + LETTERS)}
SCRIPTS = [[":", " ", "4", "2", "<|end|>", "x", "<|eot|>", "y", "</s>"], ["z", "z"]]
"""Each token is followed by the next. `p` and `q` are followed by either, at even odds."""
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<|end|>\n' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


def scripted_checkpoint(folder):
    model = tiny_model(vocab_size=len(VOCABULARY), hidden_size=64, tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(VOCABULARY), 64))
        head = model.lm_head.weight.zero_()
        for script in SCRIPTS:
            for token, following in itertools.pairwise(script):
                head[VOCABULARY[following], VOCABULARY[token]] = 3
        # The final norm multiplies by 8: after `z`, `z` leads `y` by 2.5.
        head[VOCABULARY["y"], VOCABULARY["z"]] = 3 - 2.5 / 8
        for token in "pq":
            head[[VOCABULARY["p"], VOCABULARY["q"]], VOCABULARY[token]] = 3
    quantize(model, LowBitConfig(bits=8, compute_dtype="float32")).save_pretrained(folder)
    letters = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    letters.add_special_tokens(CONTROLS)
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<|eot|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@contextlib.contextmanager
def client_of(*arguments):
    add_commands(parser := argparse.ArgumentParser())
    app, engine = application(parser.parse_args(["serve", *map(str, arguments)]))
    has_ended = threading.Event()

    def work():
        while engine is not None and not has_ended.is_set():
            engine.work()

    threading.Thread(target=work, daemon=True).start()
    try:
        with TestClient(app) as client:
            yield client
    finally:
        has_ended.set()
