from tiny import saved, tiny_model
from transformers import LlamaForCausalLM

from hf_lowbit import compat_loading


def test_an_ignored_key_is_not_reported_missing(tmp_path):
    class Ignoring(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            compat_loading.ignore_missing_keys(self, [r"lm_head\.weight"])

    folder = saved(tiny_model().model, tmp_path)
    reports = [kind.from_pretrained(folder, output_loading_info=True)[1] for kind in (LlamaForCausalLM, Ignoring)]
    assert [set(report["missing_keys"]) for report in reports] == [{"lm_head.weight"}, set()]
