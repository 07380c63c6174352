"""KL divergence of a vision-language model's answers about images, by the width of the parts that see.

    python benchmarks/images.py HuggingFaceTB/SmolVLM-256M-Instruct *.png --parts vision_model connector

The float32 model describes each image, and each packed model is scored on the tokens of those descriptions.
"""

import argparse

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from hf_lowbit import LowBitConfig, summary
from hf_lowbit.text.tables import table
from hf_lowbit_cli.evaluate.quality import compare

QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--parts", nargs="+", required=True, help="the names of the vision tower and the connector")
    parser.add_argument("--bits", type=int, default=4, help="of the language model")
    parser.add_argument("--widths", type=int, nargs="+", default=[4, 5, 6, 8])
    parser.add_argument("--new-tokens", type=int, default=48)
    args = parser.parse_args()

    processor = AutoProcessor.from_pretrained(args.model, do_image_splitting=False)
    prompt = processor.apply_chat_template(QUESTION, add_generation_prompt=True)
    model, cases = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32), []
    for path in args.images:
        inputs = processor(text=prompt, images=[Image.open(path).convert("RGB")], return_tensors="pt")
        answer = model.generate(
            **inputs, max_new_tokens=args.new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        inputs.update(input_ids=answer.sequences[:, :-1], attention_mask=None)
        cases.append((inputs, torch.cat(answer.logits)))

    rows = [["the parts that see", "MiB", "KL divergence", "on the worst image"]]
    for width in args.widths:
        config = LowBitConfig(args.bits, overrides={part: {"bits": width} for part in args.parts})
        model, errors = AutoModelForImageTextToText.from_pretrained(args.model, quantization_config=config), []
        for inputs, expected in cases:
            logits = model(**inputs, logits_to_keep=len(expected)).logits
            errors.append(compare(logits, expected[None], inputs.input_ids[:, -len(expected) :]).kl_divergence)
        mean, size = sum(errors) / len(errors), summary(model).bytes / 2**20
        rows.append([f"{width} bits", f"{size:.0f}", f"{mean:.3f}", f"{max(errors):.3f}"])
    print(table(rows, figures_from=1))


if __name__ == "__main__":
    main()
