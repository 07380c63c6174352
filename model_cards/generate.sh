#!/bin/sh
# Quantizes and measures each model, and keeps the card that `hf-lowbit quantize` writes.
# usage: model_cards/generate.sh WIKITEXT_FILE LIBRISPEECH_FOLDER [PART_OF_A_NAME]
set -eu
text=${1:?give the raw test split of WikiText-2, or its start}
clips=${2:?give a folder of LibriSpeech test-other clips with a transcripts.tsv}
only=${3:-}
cards=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

card() { # MODEL BITS DATA CREDIT
    name=${1#*/}-$2bit
    case $name in *"$only"*) ;; *) return ;; esac
    python -m hf_lowbit quantize "$1" "$work/$name" --bits "$2" --codebook grid --eval "$3"
    printf '\n## Data\n\n%s\n' "$4" | cat "$work/$name/README.md" - >"$cards/$name.md"
    rm -r "${work:?}/$name"
}

wikitext="The text is the start of the raw WikiText-2 test split (Merity et al., 2016; from Wikipedia, CC BY-SA)."
librispeech="The clips are from LibriSpeech test-other (Panayotov et al., 2015; CC BY 4.0)."
card HuggingFaceTB/SmolLM2-135M-Instruct 4 "$text" "$wikitext"
card HuggingFaceTB/SmolLM2-1.7B-Instruct 4 "$text" "$wikitext"
card openai/whisper-small 8 "$clips" "$librispeech"
