"""Small stand-ins for the models and files that the docs name."""

import re
import shutil
from pathlib import Path

import numpy as np
import soundfile
import torch
from foreign import FIXTURES, GGUF
from PIL import Image
from published import BASE_CARD, files_in
from tiny import tiny_model
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    AutoConfig,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    BertConfig,
    BertModel,
    CLIPImageProcessor,
    GenerationConfig,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
    PreTrainedTokenizerFast,
)

PROSE = "The river rises in the hills and flows south.\nIt passes two towns before it reaches the sea.\n" * 20
CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<end>"}
IMAGE_TOKEN = len(SPECIAL_TOKENS)
ON_THE_HUB = {
    r"HuggingFaceTB/SmolLM[\w.-]+": "language",
    r"HuggingFaceTB/SmolVLM[\w.-]+": "vision",
    r"openai/whisper-[\w.-]+": "speech",
    r"sentence-transformers/[\w.-]+": "encoder",
    r"someone/[\w-]+GPTQ[\w-]*": FIXTURES / "gptq-symmetric",
    r"someone/[\w-]+AWQ": FIXTURES / "awq",
    r"someone/[\w-]+FP8": FIXTURES / "fp8",
}
ON_DISK = {
    r"\bMODEL\b|\bLlama-[\w.]+-\d+B": "language",
    r"\bVISION_MODEL\b": "vision",
    r"[\w-]+\.gguf": GGUF / "llama-Q4_K_M.gguf",
    r"\w+\.txt": "prose.txt",
    r"\w+\.jpg|\bPICTURES\b": "picture.jpg",
    r"\w+\.mp3": "tone.mp3",
    r"\bclips\b": "clips",
    r"(?<![\w/])\w+\.py": "script.py",
}


def _tokenizer(**options):
    pairs = ByteLevelBPETokenizer()
    special = [*SPECIAL_TOKENS.values(), "<image>"]
    pairs.train_from_iterator([PROSE], vocab_size=272, special_tokens=special, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=pairs, chat_template=CHAT_TEMPLATE, **SPECIAL_TOKENS, **options)


def _save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    (folder / "README.md").write_text(BASE_CARD)


@torch.no_grad()
def _make_brief(model):
    """Each token is followed by the one of half its id, so an answer soon comes down to the end token."""
    embedding = model.get_input_embeddings().weight.mul_(50)
    following = torch.arange(len(embedding)) // 2
    following[following <= IMAGE_TOKEN] = model.config.get_text_config().eos_token_id
    model.lm_head.weight.index_add_(0, following, embedding, alpha=0.05)
    return model


def _text_models(folder):
    tokenizer = _tokenizer()
    sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
    ids = dict(vocab_size=len(tokenizer), pad_token_id=0, bos_token_id=1, eos_token_id=2)
    language = _make_brief(tiny_model(**sizes, **ids, max_position_embeddings=8192))
    _save(folder / "language", language, tokenizer)
    _save(folder / "encoder", BertModel(BertConfig(**sizes, **ids)), tokenizer)

    tower = sizes | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 8}
    vision = LlavaForConditionalGeneration(
        LlavaConfig(vision_config=tower, text_config=language.config, image_token_index=IMAGE_TOKEN)
    )
    _make_brief(vision)
    pixels = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    tokenizer = _tokenizer(extra_special_tokens={"image_token": "<image>"})
    processor = LlavaProcessor(pixels, tokenizer, 8, "default", CHAT_TEMPLATE, num_additional_image_tokens=1)
    _save(folder / "vision", vision, processor)


def speech_model(folder, name="openai/whisper-tiny"):
    sizes = dict(layers=1, attention_heads=2, ffn_dim=64)
    sizes = {f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in sizes.items()}
    model = AutoModelForSpeechSeq2Seq.from_config(AutoConfig.from_pretrained(name, d_model=64, **sizes))
    model.generation_config = GenerationConfig.from_pretrained(name, max_length=12)
    _save(folder, model, AutoProcessor.from_pretrained(name))


def make_stand_ins(folder):
    _text_models(folder)
    speech_model(folder / "speech")
    (folder / "prose.txt").write_text(PROSE)
    (folder / "script.py").write_text("".join(f"print({line!r})\n" for line in PROSE.splitlines()))
    Image.new("RGB", (20, 20), "red").save(folder / "picture.jpg")
    (folder / "clips").mkdir()
    (folder / "clips" / "tone.txt").write_text("A tone.")
    for path in (folder / "tone.mp3", folder / "clips" / "tone.wav"):
        soundfile.write(path, np.sin(np.arange(16_000) * 0.2) / 4, 16_000)
    return folder


def provide(text, stand_ins, hub):
    """Puts what `text` names on the Hub and into the working folder."""
    for pattern, source in ON_THE_HUB.items():
        for name in set(re.findall(pattern, text)) - hub.repos.keys():
            hub.put(name, files_in(stand_ins / source))
    for pattern, source in ON_DISK.items():
        for name in re.findall(pattern, text):
            if not Path(name).exists():
                (shutil.copytree if (stand_ins / source).is_dir() else shutil.copy)(stand_ins / source, name)
