"""Files from llama.cpp's converter and quantizer, against its logits and tokens and the gguf package's weights."""

import re
import shutil

import gguf
import pytest
import torch
from foreign import GGUF, needs_gguf_tokenizer, opened, reasons
from safetensors.torch import load_file
from tiny import logits, relative_error

from hf_lowbit import LowBitConfig, compat, load_tokenizer, summary
from hf_lowbit.formats import dequantize
from hf_lowbit.interop.readers import GgufName, gguf_named
from hf_lowbit.interop.readers.gguf_blocks import CODED_BITS, matrices
from hf_lowbit.interop.readers.gguf_file import read_header
from hf_lowbit.interop.routing import as_weight

MODELS = {
    "llama-Q4_K_M": "llama",
    "llama-Q4_0": "llama",
    "mistral-Q4_1": "llama",
    "mixtral-Q5_0": "mixtral",
    "qwen2-IQ4_NL": "qwen2",
    "qwen3-Q5_K_S": "qwen3",
    "qwen3moe-Q8_0": "qwen3_moe",
    "gemma3-F16": "gemma3_text",
}
TEXT = "the quick brown fox, and 12 lazy dogs"


def file_of(name):
    """The last part, of one that is split."""
    return max(GGUF.glob(f"{name}*.gguf"))


@pytest.mark.parametrize("name", MODELS)
def test_the_logits_and_tokens_are_llama_cpp_s(name):
    expected = load_file(GGUF / f"{name}.safetensors")
    # Some types would be rounded again, so their layers stay in float.
    in_float = {"Q4_K_M": ["down_proj", "v_proj", "embed_tokens"], "IQ4_NL": ["*"], "F16": ["*"]}.get(
        name.split("-")[1]
    )
    model = opened(
        file_of(name), LowBitConfig(int(re.search(r"Q(\d)|$", name)[1] or 4), modules_to_not_convert=in_float)
    )
    assert model.config.model_type == MODELS[name] and "again" not in str(summary(model))
    assert relative_error(logits(model, expected["tokens"][None])[0], expected["logits"]) < 0.005
    if not compat.CONVERTS_GGUF_TOKENIZERS:
        with pytest.raises(compat.UnsupportedVersion, match=r"needs transformers 5\.27"):
            load_tokenizer(file_of(name))
    elif name != "gemma3-F16":  # Transformers assumes the order of Gemma's own vocabulary
        assert load_tokenizer(file_of(name))(TEXT).input_ids == expected["tokens"].tolist()


def test_rotary_scaling_is_read():
    llama, gemma = (gguf_named(str(file_of(name))).read({}).config for name in ("llama-Q4_K_M", "gemma3-F16"))
    assert llama.rope_parameters["rope_type"] == "llama3" and llama.rope_parameters["factor"] == 32
    assert gemma.rope_parameters["full_attention"] == {"rope_type": "linear", "rope_theta": 1e6, "factor": 8}


def test_every_type_with_codes_keeps_them():
    seen = set()
    for path in GGUF.glob("*.gguf"):
        with path.open("rb") as file:
            listed = read_header(file, str(path))[1]
        for tensor in gguf.GGUFReader(path).tensors:
            if (kind := tensor.tensor_type.name) in CODED_BITS:
                seen.add(kind)
                weight = as_weight(matrices(tensor.name, listed[tensor.name])[-1])
                ours = dequantize(weight.with_own_codes(weight.exact_scheme()))
                theirs = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).view(-1, *ours.shape)[-1]
                bound = 0 if kind.endswith("_0") else 2.0**-10
                assert ((ours - theirs).abs() <= bound * theirs.abs().amax(-1, keepdim=True)).all()
    assert seen == CODED_BITS.keys()


def test_a_mixed_file_keeps_its_wider_layers_at_its_own_width():
    for config in (None, LowBitConfig(bits=4)):
        model = opened(file_of("llama-Q4_K_M"), config)
        bits = {layer.name.split(".")[-1]: layer.bits for layer in summary(model).layers}
        assert (bits["q_proj"], bits["o_proj"], bits["down_proj"], bits["embed_tokens"]) == (4, 5, 8, 8)
        assert reasons(model)["model.layers.0.mlp.down_proj"].endswith("rounded again from Q6_K")


def test_a_float_file_is_packed_as_any_float_model_is():
    model = opened(file_of("gemma3-F16"))
    assert {layer.bits for layer in summary(model).layers} == {4, 6} and not hasattr(model.config, "converted_from")


@needs_gguf_tokenizer
def test_the_chat_template_and_the_end_token_come_from_the_file():
    tokenizer = load_tokenizer(GGUF, gguf_file="llama-Q4_0.gguf")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], tokenize=False) == "user says hello "
    assert opened(GGUF, gguf_file="llama-Q4_0.gguf").generation_config.eos_token_id == [tokenizer.eos_token_id]


def test_a_name_is_sent_to_the_hub_only_if_it_cannot_be_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my" / "models").mkdir(parents=True)
    assert gguf_named("owner/repo/Q4/a.gguf") == GgufName("owner/repo", ["Q4/a.gguf"])
    for name in ("a.gguf", "models/a.gguf", "my/models/a.gguf", "./b/c/a.gguf", "/b/c/a.gguf", "~/b/c/a.GGUF"):
        assert gguf_named(name) == GgufName(None, [name])


def test_a_folder_of_files_asks_for_one():
    with pytest.raises(ValueError, match=r"name one of them, such as .*gemma3-F16\.gguf"):
        opened(GGUF)


def damaged(folder, old=b"", new=b"", length=None):
    data = file_of("llama-Q4_0").read_bytes()
    assert old in data
    (folder / "model.gguf").write_bytes(data.replace(old, new)[:length])
    return folder / "model.gguf"


def count(key, value):
    return key.encode() + (4).to_bytes(4, "little") + value.to_bytes(4, "little")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"length": 0}, "not a little-endian GGUF file"),
        ({"length": 2000}, "truncated or damaged"),
        ({"length": -100}, "truncated: it ends before blk.0"),
        ({"old": b"llama", "new": b"lemur"}, "architecture is 'lemur'"),
        ({"old": b"\x14\0\0\0\0\0\0\0general.arch", "new": b"\xff" * 8 + b"general.arch"}, "truncated or damaged"),
        ({"old": b"llama.block_count", "new": b"llama.other_count"}, "lacks 'block_count'"),
        ({"old": b"ffn_up.weight", "new": b"ffn_xy.weight"}, "ffn_xy.weight is not one that a llama"),
        ({"old": count("block_count", 1), "new": count("block_count", 2)}, "lacks the tensor model.layers.1"),
        ({"old": count("block_count", 1), "new": count("block_count", 2**31)}, "above the limit"),
        ({"old": count("forward_length", 96), "new": count("forward_length", 128)}, "disagrees with the model's"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, damage, message):
    with pytest.raises(ValueError, match=message):
        opened(damaged(tmp_path, **damage))


def test_a_split_file_needs_every_part(tmp_path):
    first = min(GGUF.glob("mistral*.gguf"))
    with pytest.raises(ValueError, match=r"no folder or file .*00002-of-00002"):
        opened(shutil.copy(first, tmp_path))
    with pytest.raises(ValueError, match="one of 2 parts"):
        opened(shutil.copy(first, tmp_path / "renamed.gguf"))
