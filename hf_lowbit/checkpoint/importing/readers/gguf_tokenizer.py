"""A GGUF file's tokenizer, by Transformers' conversion and what llama.cpp adds to it."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from hf_lowbit import compat
from hf_lowbit.checkpoint.importing.readers.gguf_file import read_header

LLAMA_3_SPLITTERS = ("llama3", "llama-v3", "llama-bpe", "falcon3")
"""With these, a word in the vocabulary is one token whatever the merges say, and a text has a start token."""


def read_tokenizer(path: Path, options: dict[str, Any]) -> PreTrainedTokenizerFast:
    compat.require_gguf_tokenizers()
    with path.open("rb") as file:
        fields, _ = read_header(file, str(path))
    # `from_pretrained` would prefer any tokenizer.json that lies beside the file.
    tokenizer = PreTrainedTokenizerFast(gguf_file=path.name, name_or_path=str(path.parent), **options)
    if fields.get("tokenizer.ggml.pre") in LLAMA_3_SPLITTERS:
        tokenizer.backend_tokenizer.model.ignore_merges = True
        tokenizer.add_bos_token = options.get("add_bos_token", fields.get("tokenizer.ggml.add_bos_token", True))
    return tokenizer
