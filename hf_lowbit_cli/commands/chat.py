"""Chat with a model in the terminal."""

import argparse
import contextlib
import io
import sys
from collections.abc import Iterator

from hf_lowbit.hf.pretrained import load_model
from hf_lowbit_cli.commands import options
from hf_lowbit_cli.generation.conversation import ContextFull, Conversation


def _typed_lines() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` editing and history)
        print("Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D leaves.", file=sys.stderr)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict")
    with contextlib.suppress(EOFError):
        while (line := input("\n> " if at_terminal else "").strip()) != "/exit":
            if line:
                yield line


def run(args: argparse.Namespace) -> None:
    config, decoding = options.config_from(args), options.decoding_options(args)
    tokenizer = options.load_tokenizer(args)
    if not tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template; `hf-lowbit generate` continues a text with it")
    model = load_model(args.model, config, **options.loading_options(args))
    conversation = Conversation(model, tokenizer, args.system)
    for line in _typed_lines():
        if line == "/clear":
            conversation = Conversation(model, tokenizer, args.system)
            continue
        try:
            conversation.answer(line, graphs=args.graphs, **decoding)
        except ContextFull as error:
            print(f"hf-lowbit: {error}. Type less, or /clear to start again.", file=sys.stderr)
