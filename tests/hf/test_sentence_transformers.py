import pytest
import torch
from published import succeeds
from tiny import relative_error, saved
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

from hf_lowbit import LowBitConfig, LowBitLinear

library = pytest.importorskip("sentence_transformers")
PAIRS = [("a b c", "b d"), ("c a", "d d a")]


def bert(kind, folder):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, num_labels=1)
    return str(saved(kind(BertConfig(vocab_size=len(words), initializer_range=0.1, **sizes)), folder))


def outputs(model):
    if isinstance(model, library.CrossEncoder):
        return model.predict(PAIRS, convert_to_tensor=True).float()
    return model.encode([first for first, _ in PAIRS], convert_to_tensor=True).float()


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_through_model_kwargs_save_reload_and_the_command(tmp_path, kind):
    opened, source = getattr(library, kind), str(tmp_path / "source")
    original = opened(bert(BertForSequenceClassification if kind == "CrossEncoder" else BertModel, tmp_path / "bert"))
    if kind == "SentenceTransformer":
        original.append(pytest.importorskip("sentence_transformers.models").Dense(64, 16))
    original.save(source, create_model_card=False)

    packed = opened(source, model_kwargs={"quantization_config": LowBitConfig(bits=8)})
    packed.save(str(tmp_path / "saved"), create_model_card=False)
    succeeds("quantize", source, tmp_path / "out", "--bits", 8)
    succeeds("export", tmp_path / "out", tmp_path / "plain", "--format", "float")
    reloaded, converted, exported = (opened(str(tmp_path / name)) for name in ("saved", "out", "plain"))
    assert relative_error(outputs(exported), outputs(original)) < 0.05
    assert torch.equal(outputs(reloaded), outputs(packed))
    for model in (packed, reloaded, converted):
        assert any(isinstance(module, LowBitLinear) for module in model.modules())
        assert relative_error(outputs(model), outputs(original)) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("SentenceTransformer", "sentence-transformers/all-MiniLM-L6-v2"),
        ("CrossEncoder", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    ],
)
def test_a_real_model_at_the_defaults(tmp_path, kind, name):
    opened = getattr(library, kind)
    succeeds("quantize", name, tmp_path / "out")
    expected, packed = outputs(opened(name)), opened(name, model_kwargs={"quantization_config": LowBitConfig()})
    for model in (packed, opened(str(tmp_path / "out"))):
        print(kind, relative_error(outputs(model), expected))
        assert relative_error(outputs(model), expected) < 0.3
