import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hf_lowbit_cli.evaluate.quality import read_windows


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<s> $A", [[0, 2, 3], [0, 4, 2], [0, 3, 4]]),
        ("<s> $A </s>", [[0, 2, 3], [0, 4, 2], [0, 3, 4]]),
        ("$A </s>", [[2, 3, 4], [2, 3, 4]]),
        ("$A", [[2, 3, 4], [2, 3, 4]]),
    ],
)
def test_windows_begin_with_the_start_token_where_texts_get_one(tmp_path, template, expected):
    words = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3, "c": 4}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    (tmp_path / "text.txt").write_text("a b c a b c a")
    assert read_windows(str(tmp_path / "text.txt"), tokenizer, 8, 3).tolist() == expected
