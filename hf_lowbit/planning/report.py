"""`Plan`: what a dry run found, as fields and as a table."""

import dataclasses
from typing import Any

import torch

from hf_lowbit.config import LowBitConfig
from hf_lowbit.pickles import PickledByName
from hf_lowbit.planning.machine.hardware import Hardware
from hf_lowbit.planning.recipe.precision import dtype_name
from hf_lowbit.text.sizes import format_size
from hf_lowbit.text.tables import table

PLAN_VERSION = 2
"""In version 1, a plain width meant uniform layers."""
HEADING = ("width", "weights", "checkpoint", "loading*", "KL*", "fits", "batch", "parallel", "quantize*", "tokens/s*")
FOOTNOTE = "* estimates; the other sizes are exact. KL is the divergence from the float model: lower is better"


@dataclasses.dataclass(frozen=True)
class Option(PickledByName):
    """The model at one width."""

    bits: int | None
    """`None` is the float model. With `mixed`, for a `max_size`, it is the one that the mix started from."""
    mixed: bool
    weight_bytes: int
    checkpoint_bytes: int
    peak_load_bytes: int
    fits: bool
    largest_batch: int
    parallelism: str
    placement_reason: str
    estimated_quantize_seconds: float
    estimated_tokens_per_second: float | None
    estimated_kl_divergence: float | None = None

    @property
    def label(self) -> str:
        return "float" if self.bits is None else "mixed" if self.mixed else f"{self.bits} bits"


@dataclasses.dataclass(frozen=True)
class Recommendation(PickledByName):
    config: LowBitConfig
    option: Option
    batch_size: int
    """The largest that fits the context, for each copy of the model."""
    width_reason: str

    @property
    def parallelism(self) -> str:
        return self.option.parallelism


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(PickledByName):
    """The sizes are those of the config that was asked for; `recommended` differs from it if that does not fit."""

    model: str
    architecture: str
    hardware: Hardware
    parameters: int
    dtype: torch.dtype
    dtype_reason: str
    context_length: int
    batch_size: int
    kv_cache_bytes: int
    activation_bytes: int
    requested: Option
    widths: tuple[Option, ...]
    recommended: Recommendation
    notes: tuple[str, ...]

    @property
    def weight_bytes(self) -> int:
        """Exactly the bytes of the loaded model's parameters and buffers."""
        return self.requested.weight_bytes

    @property
    def peak_load_bytes(self) -> int:
        return self.requested.peak_load_bytes

    @property
    def fits(self) -> bool:
        """Loading, and then the weights with the cache and activations, fit without offloading."""
        return self.requested.fits

    def to_dict(self) -> dict[str, Any]:
        """The plan file. See `docs/planning.md`."""
        advice = self.recommended
        return {
            "plan_version": PLAN_VERSION,
            "model": self.model,
            "recommended": {
                "quantization": {key: value for key, value in advice.config.to_dict().items() if key != "quant_method"},
                "parallelism": advice.parallelism,
                "context_length": self.context_length,
                "batch_size": advice.batch_size,
            },
            "reasons": {
                "bits": advice.width_reason,
                "dtype": self.dtype_reason,
                "parallelism": advice.option.placement_reason,
            },
            "notes": list(self.notes),
            "architecture": self.architecture,
            "hardware": self.hardware.to_dict(),
            "parameters": self.parameters,
            "dtype": dtype_name(self.dtype),
            "context_length": self.context_length,
            "batch_size": self.batch_size,
            "kv_cache_bytes": self.kv_cache_bytes,
            "activation_bytes": self.activation_bytes,
            **dataclasses.asdict(self.requested),
            "widths": [dataclasses.asdict(option) for option in self.widths],
        }

    def _row(self, option: Option) -> tuple[str, ...]:
        marks = {"asked": self.requested, "recommended": self.recommended.option}
        speed, loss = option.estimated_tokens_per_second, option.estimated_kl_divergence
        return (
            option.label,
            *map(format_size, (option.weight_bytes, option.checkpoint_bytes, option.peak_load_bytes)),
            "-" if loss is None else f"{loss:.2g}",
            "yes" if option.fits else "no",
            str(option.largest_batch),
            option.parallelism,
            _duration(option.estimated_quantize_seconds),
            "-" if speed is None else f"{speed:.{int(speed < 10)}f}",
            ", ".join(mark for mark, marked in marks.items() if marked == option),
        )

    def __repr__(self) -> str:
        advice = self.recommended
        facts = [
            ("Model", f"{self.model} ({self.architecture}), {self.parameters:,} parameters"),
            ("Machine", str(self.hardware)),
            (
                "Context",
                f"{self.batch_size:,} x {self.context_length:,} tokens: KV cache {format_size(self.kv_cache_bytes)}, "
                f"activations {format_size(self.activation_bytes)}*",
            ),
        ]
        choices = [
            ("  width", advice.option.label, advice.width_reason),
            ("  dtype", dtype_name(self.dtype), self.dtype_reason),
            ("  batch", f"{advice.batch_size:,}", self._batch_reason()),
            ("  parallel", advice.parallelism, advice.option.placement_reason),
        ]
        sections = (
            [table(facts)],
            [table([(*HEADING, ""), *map(self._row, self.widths)]), FOOTNOTE],
            ["Recommended", table(choices)],
            [f"Note: {note}" for note in self.notes],
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _batch_reason(self) -> str:
        if not self.recommended.option.fits:
            return "as asked, since an offloaded model has no largest"
        return f"the most sequences of {self.context_length:,} tokens that fit beside the weights"


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s" if seconds else "-"
