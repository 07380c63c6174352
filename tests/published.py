"""Float checkpoints to publish, and ways to look at what was published."""

import contextlib
import io
import re
from pathlib import Path

import torch
from huggingface_hub import ModelCard
from tiny import VOCAB, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_lowbit.formats.scheme import Scheme
from hf_lowbit.formats.tiles import pack
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit_cli import main

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
BASE_CARD = "---\nlicense: apache-2.0\npipeline_tag: text-generation\nlanguage: [en, no]\n---\n# The base model\n"
TEXT = " ".join(f"w{index * index % 199}" for index in range(150))


def float_checkpoint(folder, model_type="llama", **fields):
    """A tiny model with everything that a repository on the Hub has."""
    model = tiny_model(model_type, **fields)
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)
    Path(folder, "README.md").write_text(BASE_CARD)
    Path(folder, "LICENSE").write_text("The terms.\n")
    return Path(folder)


def with_affine_layer(model, name):
    """Gives one packed layer random codes of the kind that GPTQ's act-order checkpoints have."""
    layer = model.get_submodule(name.removesuffix(".weight"))
    scheme = Scheme(4, 32, 0, *layer.weight.shape, 0, "ordered_affine")
    codes = torch.randint(16, (scheme.out_features, scheme.padded_in), dtype=torch.uint8)
    heads = torch.tensor([0.01, 7]).half().expand(scheme.out_features, scheme.groups, 2)
    order = torch.arange(scheme.in_features, dtype=torch.int32).flip(0)
    layer.store("weight", PackedWeight(scheme, pack(codes, heads, scheme), order), torch.float32)
    return model


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def cli(*arguments):
    """The exit status of `hf-lowbit`, what it printed, and its errors."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as errors:
        status = main(list(map(str, arguments)))
    return status, out.getvalue(), errors.getvalue().partition("hf-lowbit: error: ")[2]


def succeeds(*arguments):
    status, printed, error = cli(*arguments)
    assert status == 0, error
    return printed


def fails(*arguments):
    status, _, error = cli(*arguments)
    assert status == 1
    return error


def metadata(card):
    return ModelCard(card).data.to_dict()


def snippet(card):
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def run_snippet(card):
    names = {}
    exec(snippet(card), names)
    return names
