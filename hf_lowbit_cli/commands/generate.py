"""Stream a model's answer to a prompt, then print its size and speed."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Mapping

from torch import Tensor

from hf_lowbit.compat import load_image
from hf_lowbit.hf.pretrained import load_model, load_processor
from hf_lowbit.text.files import decode_text
from hf_lowbit_cli.commands import options
from hf_lowbit_cli.evaluate.quality import float_model_name
from hf_lowbit_cli.generation.answers import answer
from hf_lowbit_cli.generation.timing import prompt_tokens


def _with_images(args: argparse.Namespace, prompt: str) -> Mapping[str, Tensor]:
    for path in args.image:
        if not os.path.isfile(path):
            raise ValueError(f"there is no image file {path}")
    processor = load_processor(args.model, args.trust_remote_code)
    if getattr(processor, "image_processor", None) is None:
        raise ValueError(f"{args.model} takes no images")
    images = [load_image(os.path.abspath(path)) for path in args.image]
    if args.no_chat or not processor.chat_template:
        return processor(images=images, text=prompt, return_tensors="pt")
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": prompt}]
    turn = [{"role": "user", "content": content}]
    return processor.apply_chat_template(
        turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def run(args: argparse.Namespace) -> None:
    config, loading = options.config_from(args), options.loading_options(args)
    compared = args.compare or args.float_model
    float_name = float_model_name(args.model, args.float_model, args.trust_remote_code) if compared else None
    tokenizer, settings = options.load_tokenizer(args), options.decoding_options(args)
    prompt = decode_text(sys.stdin.buffer.read(), "standard input") if args.prompt == "-" else args.prompt
    if args.image:
        inputs = _with_images(args, prompt)
    else:
        inputs = {"input_ids": prompt_tokens(tokenizer, prompt, chat=not args.no_chat)}
    model = load_model(args.model, config, **loading)
    answers = [answer(model, tokenizer, inputs, stream=not args.json, graphs=args.graphs, **settings)]
    if float_name is not None:
        model = load_model(float_name, None, **loading, dtype=model.dtype)
        answers.append(answer(model, tokenizer, inputs, stream=False, graphs=args.graphs, **settings))
    if args.json:
        print(json.dumps({"answers": [*map(dataclasses.asdict, answers)]}, indent=2, ensure_ascii=False))
    else:
        # The figures go apart from the answer, so that the answer can be piped.
        print("", *answers, sep="\n", file=sys.stdout if compared else sys.stderr)
