"""Private names of Transformers that loading uses."""

from collections.abc import Iterable

from transformers import PreTrainedModel

from hf_lowbit.compat import _read


def ignore_missing_keys(model: PreTrainedModel, patterns: Iterable[str]) -> None:
    model._keys_to_ignore_on_load_missing = {*(_read(model, "_keys_to_ignore_on_load_missing") or ()), *patterns}
