import json
import math

import pytest
import torch
from PIL import Image
from published import fails, float_checkpoint, succeeds
from tiny import saved, tiny_model
from transformers import AutoTokenizer, CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from hf_lowbit import quantize
from hf_lowbit_cli import main
from hf_lowbit_cli.evaluate.quality import compare

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = "The river rises in the hills and flows south.\nIt passes two towns before it reaches the sea.\n" * 6


def report(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_generate_streams_an_answer_and_compares(capsys):
    assert main(["generate", SMOLLM, "What is the capital of France?", "--max-new-tokens", "10", "--compare"]) == 0
    text, *_, ours, theirs = capsys.readouterr().out.splitlines()
    assert "Paris" in text and "What is" not in text
    assert ours.startswith("hf_lowbit") and "float" in theirs and "tokens a second" in theirs
    assert float(ours.split()[1]) < float(theirs.split()[1]) / 3


def test_eval_orders_the_widths_and_reads_any_usual_encoding(capsys, tmp_path):
    (tmp_path / "plain.txt").write_text(PROSE)
    (tmp_path / "windows.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-16"))
    eight, three, from_windows = (
        report(capsys, "eval", "distilbert/distilgpt2", tmp_path / file, "--bits", bits, "--window-tokens", 48)
        for file, bits in (("plain.txt", 8), ("plain.txt", 3), ("windows.txt", 3))
    )
    assert three == from_windows and eight["windows"] == 2
    assert 0 < eight["kl_divergence"] < three["kl_divergence"] / 10
    assert eight["perplexity"] == pytest.approx(eight["float_perplexity"], rel=0.05)


def test_the_scores_on_known_distributions():
    ours, theirs = torch.tensor([[0.25, 0.75]] * 3).log(), torch.tensor([[0.6, 0.4]] * 3).log()
    quality = compare([ours], [theirs], torch.tensor([[0, 1, 1]]))
    assert (quality.perplexity, quality.float_perplexity, quality.top1_agreement) == pytest.approx((4 / 3, 2.5, 0))
    assert quality.kl_divergence == pytest.approx(0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75))


def test_bench_reports_every_round_of_each_runtime(capsys, tmp_path):
    model = tiny_model()
    options = ["--rounds", 2, "--prompt-tokens", 8, "--new-tokens", 3, "--compute-dtype", "float32"]
    ours, theirs = report(capsys, "bench", saved(model, tmp_path), *options)["results"]
    assert theirs["weight_bytes"] == model.get_memory_footprint()
    assert ours["peak_load_bytes"] >= ours["weight_bytes"] == quantize(model).get_memory_footprint()
    assert len(ours["decode_rates"]) == len(theirs["prefill_rates"]) == 2 and ours["decode_speedup"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "{float}", "hello", "--bits", "9"], "bits must be"),
        (["generate", "distilbert/distilgpt2", " "], "prompt is empty"),
        (["eval", "distilbert/distilgpt2", "{folder}/absent.txt"], "cannot read"),
        (["eval", "distilbert/distilgpt2", "{folder}/empty.txt"], "at least 2 tokens"),
        (["eval", "distilbert/distilgpt2", "{folder}/latin.txt"], "not UTF-8"),
        (["eval", "{packed}", "{folder}/empty.txt"], "--float-model"),
        (["bench", "{float}", "--gguf", "{folder}/absent.gguf"], "no GGUF file"),
        (["bench"], "name a MODEL"),
    ],
)
def test_a_mistake_is_one_clear_line(capsys, tmp_path, arguments, message):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    folders = {"float": saved(tiny_model(), tmp_path / "f"), "packed": saved(quantize(tiny_model()), tmp_path / "p")}
    assert main([argument.format(folder=tmp_path, **folders) for argument in arguments]) == 1
    errors = capsys.readouterr().err
    assert message in errors.splitlines()[-1] and "Traceback" not in errors


def test_a_drafted_speed_says_so(capsys, tmp_path):
    words = ["generate", float_checkpoint(tmp_path), "w5 w6 w5 w6", "--max-new-tokens", 12, "--no-int8-activations"]
    (drafted,), (plain,) = (report(capsys, *words, *flag)["answers"] for flag in ([], ["--no-draft"]))
    assert drafted["drafting"] and not plain["drafting"] and drafted["text"] == plain["text"]
    assert "drafting on" in succeeds(*words, "--compare") and "draft" not in succeeds(*words, "--compare", "--no-draft")


def test_generate_shows_the_model_an_image(capsys, tmp_path):
    text_only, folder = float_checkpoint(tmp_path / "text"), tmp_path / "vision"
    vision = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    text = tiny_model(initializer_range=0.2).config
    config = LlavaConfig(vision_config=vision | {"image_size": 16}, text_config=text, image_token_index=3)
    model = LlavaForConditionalGeneration(config)
    model.model.multi_modal_projector.linear_2.weight.data *= 100
    model.save_pretrained(folder)
    template = "{% for part in messages[0].content %}{{ part.text or 'w3 ' }} {% endfor %}"
    pixels = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    tokenizer = AutoTokenizer.from_pretrained(text_only, extra_special_tokens={"image_token": "w3"})
    LlavaProcessor(pixels, tokenizer, 8, "default", template, num_additional_image_tokens=1).save_pretrained(folder)
    answers = set()
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(image := tmp_path / f"{colour}.png")
        (answer,) = report(capsys, "generate", folder, "w5 w6", "--image", image, "--max-new-tokens", 6)["answers"]
        answers.add(answer["text"])
    assert len(answers) == 2
    assert "takes no images" in fails("generate", text_only, "w5", "--image", image)
    assert "no image file" in fails("generate", folder, "w5", "--image", tmp_path / "absent.png")
    assert "LICENSE" in fails("generate", folder, "w5", "--image", text_only / "LICENSE")
