"""Tiny checkpoints that recite a script, and a server in this process."""

import argparse
import contextlib
import itertools
import json
import threading

import openai
import torch
from tiny import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit_cli import add_commands
from hf_lowbit_cli.commands.serve import serving

CONTROLS = ["<unk>", "<s>", "</s>", "<|end|>", "<|eot|>"]
LETTERS = list("A: 42xyzpq\ufeff\r\n")
VOCABULARY = {token: index for index, token in enumerate(CONTROLS + LETTERS)}
SCRIPTS = [[":", " ", "4", "2", "<|end|>", "x", "<|eot|>", "y", "</s>"], ["z", "z"]]
"""Each token is followed by the next. `p` and `q` are followed by either, at even odds."""
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}{{ '<|end|>\n' if m.role == 'assistant' else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)
CALL = '{"name": "add", "arguments": {"a": 1}}'
TOOL_SCRIPT = ["@", "<think>", "Hm", "</think>", "Sure", "<tool_call>", CALL, "</tool_call>", "<|end|>"]
TOOL_TEMPLATE = (
    "{# <think> #}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.arguments.a }}</tool_call>{% endfor %}"
    "{{ m.content }}{{ '<|end|>' if m.role == 'assistant' }}{% endfor %}"
)


def save_reciter(folder, vocabulary, scripts, width, others):
    """The final norm multiplies a weight by the root of `width`. `others` has more, by token and following token."""
    model = tiny_model(vocab_size=len(vocabulary), hidden_size=width, tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(len(vocabulary), width))
        head = model.lm_head.weight.zero_()
        weights = {pair: 3 for script in scripts for pair in itertools.pairwise(script)} | others
        for (token, following), weight in weights.items():
            head[vocabulary[following], vocabulary[token]] = weight
    quantize(model, LowBitConfig(bits=8, compute_dtype="float32")).save_pretrained(folder)


def scripted_checkpoint(folder):
    # After `z`, `z` leads `y` by 2.5.
    others = {("z", "y"): 3 - 2.5 / 8} | dict.fromkeys(itertools.product("pq", "pq"), 3)
    save_reciter(folder, VOCABULARY, SCRIPTS, 64, others)
    letters = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    letters.add_special_tokens(CONTROLS)
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<|eot|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


def tool_checkpoint(folder):
    """It knows every byte. After `@` it thinks, speaks and calls a tool, and would call again if it could not end."""
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    script = [bytewise.pre_tokenize_str(text)[0][0] for text in TOOL_SCRIPT]
    tokens = [*CONTROLS, *sorted(bytewise.alphabet()), *script, "Yes", "No"]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    save_reciter(folder, vocabulary, [script], 288, {("</tool_call>", "<tool_call>"): 2})
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = bytewise, decoders.ByteLevel()
    backend.add_special_tokens([*CONTROLS, "<tool_call>", "</tool_call>"])
    backend.add_tokens(["<think>", "</think>", "Yes", "No"])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=TOOL_TEMPLATE).save_pretrained(
        folder
    )
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@contextlib.contextmanager
def client_of(*arguments):
    """An HTTP client of a server on loopback. It has `openai`, that package's client, and `served`."""
    add_commands(parser := argparse.ArgumentParser())
    args, has_ended = parser.parse_args(["serve", *map(str, arguments), "--port", "0"]), threading.Event()
    with serving(args) as (url, served, _), openai.DefaultHttpxClient(base_url=url[:-3], trust_env=False) as client:
        client.openai = openai.OpenAI(base_url=url, api_key=args.api_key or "none", max_retries=0, http_client=client)
        client.served = served

        def work():
            while not has_ended.is_set():
                served.worker.work()

        (worker := threading.Thread(target=work, daemon=True)).start()
        try:
            yield client
        finally:
            has_ended.set()
            worker.join()


def is_refused(reply, reason, param=None, status=400):
    error = reply.json()["error"]
    return reply.status_code == status and reason in error["message"] and param in (None, error["param"])
