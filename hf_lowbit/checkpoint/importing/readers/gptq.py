"""GPTQ as GPTQModel and AutoGPTQ write it: codes run down the inputs, and zeros across the outputs."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from hf_lowbit.checkpoint.importing.readers.tensors import (
    Reader,
    Tensors,
    agreeing,
    checked_groups,
    group_size_in,
    setting,
    words,
)
from hf_lowbit.checkpoint.importing.source import CodedMatrix, Codes, Entry, unpack_bits, unpack_rows
from hf_lowbit.formats.headers import PLAIN_FLOATS

WIDTHS = (2, 3, 4, 8)
ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Reader):
    title = "GPTQ"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        layouts = {setting(settings, key, (None, "gptq", "gptq_v2")) for key in ("checkpoint_format", "format")}
        if layouts == {"gptq", "gptq_v2"}:
            raise ValueError("its checkpoint_format and its format disagree")
        setting(settings, "pack_dtype", ["int32"], "int32")
        setting(settings, "is_marlin_format", [False], False)
        if settings.get("rotation"):
            raise ValueError("it has a rotation, whose Hadamard transform of the activations cannot be run")
        self.stores_zero_less_one, self.symmetric = "gptq_v2" not in layouts, settings.get("sym", True)
        self.bits, self.group_size = setting(settings, "bits", WIDTHS), group_size_in(settings)
        self.is_reordered = bool(settings.get("desc_act"))
        # The shapes show which of the per-module rules applied.
        rules: list[Mapping[str, Any]] = [{}, *(rule for rule in (settings.get("dynamic") or {}).values() if rule)]
        self.declared = [(setting(r, "bits", WIDTHS, self.bits), group_size_in(r, self.group_size)) for r in rules]
        self.is_all_symmetric = all(rule.get("sym", settings.get("sym")) for rule in rules)

    def entries(self, tensors: Tensors) -> Iterator[tuple[str, Entry]]:
        for name in tensors.before(".qweight"):
            yield f"{name}.weight", self._matrix(name, tensors)

    def _matrix(self, name: str, tensors: Tensors) -> CodedMatrix:
        codes = tensors.take(f"{name}.qweight", ["I32"], None, None)
        outputs = codes.shape[1]
        scales = tensors.take(f"{name}.scales", PLAIN_FLOATS, None, outputs)
        groups = tensors.take(f"{name}.g_idx", ["I32", "I64"], None) if f"{name}.g_idx" in tensors else None
        if groups is None and self.is_reordered:
            raise ValueError(f"it lacks the tensor {name}.g_idx, which desc_act needs")
        inputs = len(codes) * 32 // self.bits if groups is None else len(groups)
        bits, group_size = agreeing(name, self.declared, inputs, len(codes), len(scales))
        packed_zeros = tensors.take(f"{name}.qzeros", ["I32"], len(scales), words(outputs, bits))

        def zeros(rows: slice) -> Tensor:
            if not self.stores_zero_less_one:
                return unpack_rows(packed_zeros, bits, rows)
            if bits == 3:
                return (unpack_rows(packed_zeros, bits, rows) + 1) & 7
            # The writer subtracts from the whole word, so a zero of 0 borrows from its neighbour.
            first = rows.start // 32
            whole = packed_zeros[:, first * bits : words(rows.stop, bits)] + ONE_IN_EACH_FIELD[bits]
            return unpack_rows(whole, bits, slice(rows.start - 32 * first, rows.stop - 32 * first))

        def read(rows: slice) -> Codes:
            return Codes(unpack_bits(codes[:, rows].T, bits)[:, :inputs], scales[:, rows].T, zeros(rows))

        lowest, highest = (int(zero) - 2 ** (bits - 1) for zero in zeros(slice(0, outputs)).aminmax())
        symmetric = lowest == highest == 0
        if self.is_all_symmetric and lowest == highest == (1 if self.stores_zero_less_one else -1):
            layout = "gptq_v2" if self.stores_zero_less_one else "gptq"
            raise ValueError(
                f"{name}.qzeros are all one step from the middle, though its config says sym. They are in the layout "
                f"{layout!r}, so say that as the checkpoint_format, and any format, in its config.json"
            )
        groups = None if groups is None else checked_groups(f"{name}.g_idx", groups, group_size)
        return CodedMatrix(self.title, (outputs, inputs), bits, group_size, read, symmetric, groups)
