import copy
import json
import threading
import warnings
import weakref

import architectures
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import VOCAB, load, logits, relative_error, saved, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from hf_lowbit import LowBitConfig, plan, quantize, summary
from hf_lowbit.hf import loading
from hf_lowbit.methods.calibration import batches, layers, sequential, source


def tokens(seed, shape=(8, 48)):
    """From a few words only, so that a random model's inputs have something to learn from."""
    return torch.randint(3, 15, shape, generator=torch.Generator().manual_seed(seed))


BATCHES = [{"input_ids": tokens(1)}, {"input_ids": tokens(2, (5, 31))}]
UNSEEN = tokens(3)
TEXTS = [" ".join(f"w{token}" for token in row) for row in tokens(4).tolist()]


@pytest.fixture(autouse=True)
def short_sequences(monkeypatch):
    monkeypatch.setattr(batches, "SEQUENCE_TOKENS", 32)


def with_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="w1 $A w2", special_tokens=[("w1", 1), ("w2", 2)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def error(model, float_model):
    return relative_error(logits(model, UNSEEN), logits(float_model, UNSEEN))


def same_weights(one, other):
    ours, theirs = one.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def uncalibrated(model):
    return {layer.name: layer.reason for layer in summary(model).layers if "not calibrated" in layer.reason}


@pytest.mark.parametrize(
    "fields", [{}, {"portable": True}, {"codebook": "trellis"}], ids=["grid", "portable", "trellis"]
)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_loading_and_quantizing_in_memory_agree_and_beat_the_data_free_method(tmp_path, model_type, fields):
    original = tiny_model(model_type)
    folder = saved(original, tmp_path, max_shard_size="100KB")
    model, plain = load(folder, calibration=BATCHES, **fields), load(folder, **fields)
    assert not uncalibrated(model)
    assert error(model, original) < 0.75 * error(plain, original)
    assert summary(model).bytes == summary(plain).bytes
    assert same_weights(model, quantize(original, LowBitConfig(calibration=BATCHES, **fields)))


@pytest.mark.parametrize("bits", [3, 4])
def test_self_calibration_is_repeatable_and_leaves_no_trace(tmp_path, bits):
    original = tiny_model(tie_word_embeddings=True)
    original.generation_config.repetition_penalty = 1.3
    folder, threads = saved(original, tmp_path / "float"), set(threading.enumerate())
    model = load(folder, bits=bits, calibration="self")
    state = torch.manual_seed(123).get_state()
    assert same_weights(model, quantize(original.train(), LowBitConfig(bits, calibration="self")))
    assert torch.equal(torch.get_rng_state(), state) and original.training and original.model.norm.weight.requires_grad
    assert not any("_run" in thread.name for thread in set(threading.enumerate()) - threads)
    assert model.generation_config.repetition_penalty == 1.3
    assert not any(module._forward_pre_hooks for module in model.modules() if isinstance(module, nn.Linear))
    assert model.lm_head.weight_packed is model.model.embed_tokens.weight_packed
    assert not same_weights(model, load(folder, bits=bits))
    assert summary(model).bytes == summary(load(folder, bits=bits)).bytes
    assert torch.equal(logits(load(saved(model, tmp_path / "packed"))), logits(model))
    assert json.loads((tmp_path / "packed/config.json").read_text())["quantization_config"]["calibrated"] is True


def test_texts_in_a_list_or_a_file_give_the_same_model_and_are_not_saved(tmp_path):
    original = tiny_model()
    folder = with_tokenizer(saved(original, tmp_path / "float"))
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-8-sig"))
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    model = load(folder, calibration=TEXTS)
    assert error(model, original) < 0.75 * error(load(folder), original)
    assert all(same_weights(model, load(folder, calibration=tmp_path / name)) for name in ("a.txt", "a.jsonl"))
    assert TEXTS[0] not in (saved(model, tmp_path / "packed") / "config.json").read_text()


def test_windows_have_the_special_tokens_and_come_from_all_of_a_long_text(tmp_path):
    model = load(with_tokenizer(saved(tiny_model(), tmp_path)))
    given = batches.given_batches(model, ["w5 " * 50000 + "w6 " * 50000])
    windows = torch.cat([batch.kwargs["input_ids"] for batch in given])
    assert windows.shape == (16, 32) and windows[:, 0].eq(1).all() and windows[:, -1].eq(2).all()
    assert windows[0, 5] == 5 and windows[-1, 5] == 6


@pytest.mark.parametrize(
    ("calibration", "has_tokenizer", "message"),
    [
        ("no such file.txt", True, "no file"),
        (["w5 w6 w7"], True, "gives 3 tokens.* at least 256"),
        (["", " \n"], True, "blank"),
        (["w5", BATCHES[0]], True, r"calibration\[0\] is a str"),
        ([[5, 6, 7]], True, "without tensors"),
        (TEXTS, False, "need a tokenizer"),
    ],
)
def test_bad_input_is_refused_before_any_weight_is_read(tmp_path, monkeypatch, calibration, has_tokenizer, message):
    folder = saved(tiny_model("llama" if has_tokenizer else "gpt2"), tmp_path)
    monkeypatch.setattr(loading.QuantizeOnLoad, "convert", lambda *args, **kwargs: pytest.fail("a weight was read"))
    with pytest.raises(ValueError, match=message):
        load(with_tokenizer(folder) if has_tokenizer else folder, calibration=calibration)


@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_a_batch_that_fails_leaves_a_model_in_memory_as_it_was(model_type):
    model = tiny_model(model_type)
    before, classes = copy.deepcopy(model), [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=r"calibration batch 2 of 2.*out of range"):
        quantize(model, LowBitConfig(calibration=[UNSEEN, UNSEEN + VOCAB]))
    assert same_weights(model, before) and [type(module) for module in model.modules()] == classes
    assert torch.equal(logits(model), logits(before))


def test_padding_does_not_count():
    mask = torch.arange(48).expand(8, 48) < 30
    padded = [[{"input_ids": tokens(1).where(mask, filler), "attention_mask": mask.long()}] for filler in (0, 99)]
    assert same_weights(*(quantize(tiny_model(), LowBitConfig(calibration=batch)) for batch in padded))


def test_layers_with_one_input_share_its_statistics(monkeypatch):
    widths, gather = [], sequential.gather
    monkeypatch.setattr(sequential, "gather", lambda inputs: widths.append(inputs[0].shape[1]) or gather(inputs))
    quantize(tiny_model(), LowBitConfig(calibration=BATCHES))
    assert widths == [96, 96, 96, 200] * 2 + [96]


def test_an_expert_with_few_tokens_is_packed_without_data_and_summary_says_so():
    def build():
        model = tiny_model("mixtral", num_experts_per_tok=1)
        model.model.layers[0].mlp.gate.weight.data[1:] = model.model.layers[0].mlp.gate.weight.data[0] * -1
        return model

    model, plain = quantize(build(), LowBitConfig(calibration=BATCHES)), quantize(build())
    reason = uncalibrated(model)["model.layers.0.mlp.experts.down_proj"]
    ours, theirs = (one.model.layers[0].mlp.experts.down_proj_packed for one in (model, plain))
    left = [expert for expert in range(4) if torch.equal(ours[expert], theirs[expert])]
    assert len(left) == 2
    assert f"experts {left[0]}, {left[1]} not calibrated: fewer than 64 tokens" in reason


def test_checkpoints_with_other_names_or_formats_are_read_again_correctly(tmp_path):
    folder = saved(tiny_model("gpt2"), tmp_path)
    expected, file = load(folder, calibration=BATCHES), folder / "model.safetensors"
    tensors = {key.removeprefix("transformer."): tensor.clone() for key, tensor in load_file(file).items()}
    file.unlink()
    save_file(tensors, file, {"format": "pt"})
    assert same_weights(load(folder, calibration=BATCHES), expected)
    file.unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert same_weights(load(folder, calibration=BATCHES), expected)


def test_a_weight_that_reads_back_differently_is_never_used(tmp_path, monkeypatch):
    folder, read = saved(tiny_model(), tmp_path), source._from_safetensors
    monkeypatch.setattr(source, "_from_safetensors", lambda f, key: read(f, key).T if "q_proj" in key else read(f, key))
    with pytest.warns(UserWarning, match="not calibrated, such as model.layers.0.self_attn.q_proj"):
        model = load(folder, calibration=BATCHES)
    assert list(uncalibrated(model)) == [f"model.layers.{index}.self_attn.q_proj" for index in (0, 1)]
    ours, theirs = (one.model.layers[0].self_attn.q_proj.weight_packed for one in (model, load(folder)))
    assert torch.equal(ours, theirs)


def test_an_offloaded_model_says_that_it_is_not_calibrated(tmp_path):
    device_map = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    with pytest.warns(UserWarning, match="packed without it: the model is offloaded"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            saved(tiny_model(), tmp_path / "float"),
            quantization_config=LowBitConfig(calibration="self"),
            device_map=device_map,
            offload_folder=tmp_path / "offload",
        )
    assert not model.config.quantization_config.record.calibrated


def test_a_speech_model_takes_its_own_batches_and_writes_its_decoder_inputs():
    torch.manual_seed(0)
    sizes = dict(d_model=64, encoder_ffn_dim=96, decoder_ffn_dim=96, num_mel_bins=8, max_source_positions=40)
    depths = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=2, decoder_attention_heads=2)
    ids = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)
    config = transformers.WhisperConfig(**sizes, **depths, **ids, begin_suppress_tokens=None)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    for calibration, message in (("self", "pass a list of its input batches"), (TEXTS, "cannot be calibrated on text")):
        with pytest.raises(ValueError, match=message):
            quantize(model, LowBitConfig(calibration=calibration))
    quantize(model, LowBitConfig(calibration=[{"input_features": torch.randn(4, 8, 80, dtype=torch.float64)}]))
    assert not uncalibrated(model)


def test_a_text_to_text_model_takes_texts(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCAB, d_model=64, d_ff=96, d_kv=16, num_layers=2, decoder_start_token_id=0
    )
    original = transformers.T5ForConditionalGeneration(config).eval()
    folder = saved(original, tmp_path / "float")
    original.config.name_or_path = str(with_tokenizer(tmp_path / "tokenizer"))
    plain = load(folder, transformers.AutoModelForSeq2SeqLM)
    model = quantize(copy.deepcopy(original), LowBitConfig(calibration=TEXTS))
    with torch.no_grad():
        ours, theirs, expected = (one(UNSEEN, labels=UNSEEN).logits for one in (model, plain, original))
    assert not uncalibrated(model) and relative_error(ours, expected) < relative_error(theirs, expected)


class Plain(nn.Module):
    """Uses one layer twice and another never, and changes a tensor between two layers that read it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.twice, self.unused = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, inputs):
        hidden = inputs.clone()
        hidden += self.first(hidden)
        return self.twice(hidden) + self.twice(2 * hidden)


@pytest.mark.parametrize("fields", [{}, {"max_size": 8000}])
def test_any_module_takes_tensors(monkeypatch, fields):
    calls, gather = [], sequential.gather
    monkeypatch.setattr(sequential, "gather", lambda inputs: calls.append(1) or gather(inputs))
    torch.manual_seed(1)
    seen, unseen = (torch.randn(600, 6) @ torch.randn(6, 64)).split(300)
    model, plain = (
        quantize(Plain(), LowBitConfig(calibration=[seen], **fields)),
        quantize(Plain(), LowBitConfig(**fields)),
    )
    with torch.no_grad():
        assert relative_error(model(unseen), Plain()(unseen)) < 0.8 * relative_error(plain(unseen), Plain()(unseen))
    assert len(calls) == 2


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_size_is_met_and_the_plan_bounds_it(tmp_path, model_type):
    folder = saved(tiny_model(model_type), tmp_path / "float")
    size = summary(load(folder, bits=3)).bytes
    planned = plan(str(folder), LowBitConfig(max_size=size, calibration="self", compute_dtype="float32")).weight_bytes
    assert summary(load(folder, max_size=size)).bytes == planned
    model = load(folder, max_size=size, calibration="self")
    assert 0.98 * size <= summary(model).bytes <= planned <= size
    assert torch.equal(logits(load(saved(model, tmp_path / "packed"))), logits(model))


def test_measured_sensitivity_finds_a_layer_that_no_rule_of_thumb_could():
    def widths(**fields):
        model = tiny_model(num_hidden_layers=4)
        model.model.layers[1].self_attn.o_proj.weight.data *= 20
        model.model.layers[3].mlp.down_proj.weight.data *= 0.01
        layers = summary(quantize(model, LowBitConfig(max_size=230_000, **fields))).layers
        bits = {layer.name.removeprefix("model.layers."): layer.bits for layer in layers}
        return bits["1.self_attn.o_proj"], bits["3.mlp.down_proj"]

    (loud, quiet), (guessed_loud, guessed_quiet) = widths(calibration=BATCHES), widths()
    assert loud > guessed_loud and quiet == 2 < guessed_quiet


def test_two_bits_warn_only_without_calibration(tmp_path):
    folder = saved(tiny_model(), tmp_path)
    with pytest.warns(UserWarning, match='2 bits without calibration.*calibration="self"'):
        load(folder, bits=2)
    with pytest.warns(UserWarning, match="2 bits without calibration"):
        quantize(tiny_model(), LowBitConfig(2))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "2 bits|.* 2 bits")
        load(saved(load(folder, bits=2, calibration=BATCHES), tmp_path / "packed"))
        load(folder, bits=3, overrides={"k_proj": {"bits": 2}})


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe", "mamba", "gpt_neox", "gemma3_text"])
def test_other_architectures_calibrate_from_their_checkpoints_as_in_memory(tmp_path, model_type):
    original, _ = architectures.build(model_type)
    model = load(saved(original, tmp_path), calibration="self")
    assert model.config.quantization_config.record.calibrated
    assert not any("read again" in reason for reason in uncalibrated(model).values())
    assert same_weights(model, quantize(original, LowBitConfig(calibration="self")))


@pytest.mark.parametrize("bits", [3, 4])
def test_a_weight_is_freed_as_soon_as_it_is_replaced(tmp_path, monkeypatch, bits):
    replace, survivors = layers.Layers.replace, []

    def watched(self, name, packed, **options):
        old = weakref.ref(self.packed(name).data.untyped_storage())
        replace(self, name, packed, **options)
        survivors.append(old())

    monkeypatch.setattr(layers.Layers, "replace", watched)
    load(saved(tiny_model("qwen2"), tmp_path), bits=bits, calibration="self")  # it samples on fused layers
    assert len(survivors) >= 15 and all(survivor is None for survivor in survivors)
