"""Checks every architecture. `python tests/sweep.py docs/architectures.md` writes the table."""

import collections
import copy
import dataclasses
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from architectures import build, outputs
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_lowbit import LowBitConfig, summary

MOST_ROUNDING_ERROR = 0.05
MOST_WIRING_ERROR = 1e-4

FAMILIES = {
    ("causal", "AutoModelForCausalLM"): " ".join(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ("sequence to sequence", "AutoModelForSeq2SeqLM"): "bart blenderbot fsmt led longt5 m2m_100 marian mbart mt5 "
    "nllb-moe pegasus pegasus_x plbart prophetnet switch_transformers t5 t5gemma umt5",
    ("encoder", "AutoModelForMaskedLM"): "albert bert convbert deberta deberta-v2 distilbert electra flaubert fnet "
    "layoutlm longformer mobilebert modernbert mpnet nystromformer roberta xlm-roberta",
    ("vision", "AutoModelForImageClassification"): "beit data2vec-vision dinov2 ijepa pvt segformer siglip vit vit_msn",
    ("vision", "AutoModel"): "clip_vision_model dinov3_vit siglip_vision_model vit_mae yolos",
    ("vision-language", "AutoModel"): "clip siglip",
    ("vision-language", "AutoModelForImageTextToText"): "aya_vision blip gemma3 internvl llava paligemma qwen2_5_vl "
    "qwen2_vl qwen3_vl qwen3_vl_moe",
    ("speech", "AutoModelForSpeechSeq2Seq"): "moonshine speech_to_text whisper",
    ("speech", "AutoModelForCTC"): "data2vec-audio hubert parakeet_ctc sew wav2vec2 wavlm",
}
HEADINGS = {
    "causal": "Causal language models",
    "sequence to sequence": "Sequence to sequence",
    "encoder": "Encoders",
    "vision": "Vision",
    "vision-language": "Vision and language",
    "speech": "Speech",
}
FAILED = "**fails**"
INTRODUCTION = f"""# Architectures

{{passed}} of the {{built}} model types checked pass on Transformers {{version}}. `make architectures` writes this page.

Each type is built at a tiny size with random weights, and loaded at 8 bits on a CPU. It passes if all of this holds:

- **From float:** the median relative error of a position's output is below {MOST_ROUNDING_ERROR}.
- **From dequantized:** with `int8_activations=False`, no position is further than {MOST_WIRING_ERROR:.0e} from the
  model that `dequantize()` gives, and `generate` gives the same tokens. This tells wrong wiring from rounding.
- **Bytes**, as a share of float32's, is below 1, and `num_parameters()` is unchanged. Position tables weigh far more
  in a tiny model than in a real one.
- The saved model reloads to identical outputs, and the dequantized one reloads in stock Transformers.
- It runs in bfloat16 wherever the float model does.
"""
CASES = [(name, auto, family) for (family, auto), names in FAMILIES.items() for name in sorted(names.split())]


@dataclasses.dataclass
class Result:
    rounding_error: float
    wiring_error: float
    share_of_bytes: float
    kept_in_float: list[str]


def row_errors(actual, expected):
    """The relative error of each position's output."""
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)


def _generated(model, inputs):
    prompt = {name: value.clone() for name, value in inputs.items() if name != "decoder_input_ids"}
    torch.manual_seed(0)
    return model.generate(**prompt, max_new_tokens=3, do_sample=False)


def _works(function, *arguments):
    try:
        function(*arguments)
    except Exception:
        return False
    return True


def check(source, inputs, folder):
    """Asserts all that the table claims of one float model."""
    loader = type(source)

    def load(name, **fields):
        config = LowBitConfig(8, **{"compute_dtype": "float32"} | fields)
        return loader.from_pretrained(folder / name, quantization_config=config)

    source.save_pretrained(folder / "float")
    stock = loader.from_pretrained(folder / "float")
    expected = outputs(stock, inputs)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A packed weight was written to")
        model = load("float")
        actual = outputs(model, inputs)
    # The median, since rounding may send a token to another expert.
    rounding = float(row_errors(actual, expected).median())
    assert rounding < MOST_ROUNDING_ERROR, f"8-bit outputs are {rounding:.3f} from float"
    share = model.get_memory_footprint() / stock.get_memory_footprint()
    assert share < 1, "no fewer bytes"
    assert model.num_parameters() == stock.num_parameters(), "another parameter count"
    reasons = sorted({layer.reason.split(",")[0] for layer in summary(model).layers if layer.bits is None})

    model.save_pretrained(folder / "packed")
    # Copies, since torch's float kernels round by where a mapped tensor happens to lie in its file.
    before, after = (outputs(copy.deepcopy(one), inputs) for one in (model, load("packed")))
    assert torch.equal(before, after), "the reload differs"

    exact = load("packed", int8_activations=False)
    unpacked = copy.deepcopy(exact).dequantize()
    reference = outputs(unpacked, inputs)
    wiring = float(row_errors(outputs(exact, inputs), reference).max())
    assert wiring < MOST_WIRING_ERROR, f"outputs are {wiring:.1e} from the dequantized model's"
    if stock.can_generate() and _works(_generated, stock, inputs):
        assert torch.equal(_generated(exact, inputs), _generated(unpacked, inputs)), "other tokens"
    unpacked.save_pretrained(folder / "unpacked")
    again = outputs(loader.from_pretrained(folder / "unpacked"), inputs)
    assert row_errors(again, reference).max() < MOST_WIRING_ERROR, "the dequantized model reloads differently"

    half = loader.from_pretrained(folder / "float", dtype=torch.bfloat16)
    if _works(outputs, half, inputs):
        allowed = MOST_ROUNDING_ERROR + 2 * row_errors(outputs(half, inputs), expected).median()
        error = row_errors(outputs(load("float", compute_dtype="bfloat16"), inputs), expected).median()
        assert error < allowed, f"outputs in bfloat16 are {error:.3f} from float"
    return Result(rounding, wiring, share, reasons)


def _row(case):
    """The cells of one line of the table, after the name."""
    try:
        source, inputs = build(*case)
    except LookupError:
        return None
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = check(source, inputs, Path(folder))
        except Exception as error:
            traceback.print_exc()
            return [FAILED, "", "", "", f"{type(error).__name__}: {error}".splitlines()[0]]
    errors = [f"{result.rounding_error:.3f}", f"{result.wiring_error:.0e}"]
    return ["passes", *errors, f"{result.share_of_bytes:.2f}", "; ".join(result.kept_in_float)]


def table(rows):
    """The page, from the cells of each case."""
    built = {case: cells for case, cells in rows.items() if cells}
    passed = sum(cells[0] != FAILED for cells in built.values())
    lines = [INTRODUCTION.format(version=transformers.__version__, passed=passed, built=len(built))]
    for family in dict.fromkeys(family for _, _, family in rows):
        members = sorted((case[0], cells) for case, cells in rows.items() if case[2] == family)
        lines += [f"## {HEADINGS[family]} ({sum(bool(cells) for _, cells in members)})", ""]
        lines += ["| Type | Result | From float | From dequantized | Bytes | Layers kept in float |", "|---" * 6 + "|"]
        lines += [f"| `{name}` | {' | '.join(cells)} |" for name, cells in members if cells]
        if unbuilt := [f"`{name}`" for name, cells in members if not cells]:
            lines += ["", f"Not checked, as the generic small fields give no float model: {', '.join(unbuilt)}."]
        lines.append("")
    return "\n".join(lines)


def lost_types(page, rows):
    """Those that the page lists as checked, and that this Transformers has, but that no longer build."""
    listed = collections.Counter(re.findall(r"^\| `(\S+)` \|", page, re.MULTILINE))
    built = collections.Counter(case[0] for case, cells in rows.items() if cells)
    return sorted(name for name in listed - built if name in transformers.CONFIG_MAPPING)


def main(page):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    rows = {}
    for case in CASES:
        rows[case] = _row(case)
        print(case[0], *(rows[case] or ["does not build"]), flush=True)
    if lost := lost_types(Path(page).read_text(), rows):
        return f"fewer types build than {page} lists, so it is left as it is: {', '.join(lost)}"
    Path(page).write_text(table(rows))
    return any(cells and cells[0] == FAILED for cells in rows.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
