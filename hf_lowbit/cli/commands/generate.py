"""Stream a model's answer to a prompt, then print its size and speed."""

import argparse
import dataclasses
import json
import sys

from transformers import AutoTokenizer

from hf_lowbit.bench.answers import answer
from hf_lowbit.bench.generation import prompt_tokens
from hf_lowbit.cli import options
from hf_lowbit.evaluate.quality import float_model_name
from hf_lowbit.interop.pretrained import load_model


def run(args: argparse.Namespace) -> None:
    config, loading = options.config_from(args), options.loading_options(args)
    compared = args.compare or args.float_model
    float_name = float_model_name(args.model, args.float_model, args.trust_remote_code) if compared else None
    model = load_model(args.model, config, **loading)
    tokenizer = AutoTokenizer.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)
    tokens = prompt_tokens(tokenizer, sys.stdin.read() if args.prompt == "-" else args.prompt, chat=not args.no_chat)
    settings = {"max_new_tokens": args.max_new_tokens, "temperature": args.temperature}
    answers = [answer(model, tokenizer, tokens, stream=not args.json, **settings)]
    if float_name is not None:
        model = load_model(float_name, None, **loading, dtype=model.dtype)
        answers.append(answer(model, tokenizer, tokens, stream=False, **settings))
    if args.json:
        print(json.dumps({"answers": [*map(dataclasses.asdict, answers)]}, indent=2, ensure_ascii=False))
    else:
        # The figures go apart from the answer, so that the answer can be piped.
        print("", *answers, sep="\n", file=sys.stdout if compared else sys.stderr)
