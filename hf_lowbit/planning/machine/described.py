"""Machines that a user describes, by preset or in a file."""

import dataclasses
import os
import re
import reprlib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_lowbit.backends.gpus import Gpu, parse_capability
from hf_lowbit.planning.machine.hardware import NOTABLE_INSTRUCTION_SETS, Hardware, this_machine
from hf_lowbit.text.documents import EXTENSIONS, known_fields, plain_name, read_document, whole_number
from hf_lowbit.text.sizes import parse_size
from hf_lowbit.text.spelling import nearest_name

MIB, GB = 2**20, 10**9
PRESETS = (
    Gpu("T4", 15360 * MIB, 7.5, 320 * GB),
    Gpu("V100", 16384 * MIB, 7.0, 900 * GB),
    Gpu("V100 32GB", 32768 * MIB, 7.0, 900 * GB),
    Gpu("A10", 23028 * MIB, 8.6, 600 * GB),
    Gpu("A100", 40960 * MIB, 8.0, 1555 * GB),
    Gpu("A100 80GB", 81920 * MIB, 8.0, 2039 * GB),
    Gpu("RTX 4090", 24564 * MIB, 8.9, 1008 * GB),
    Gpu("H100", 81559 * MIB, 9.0, 3350 * GB),
)
ALIASES = {"t416gb": "t4", "v10016gb": "v100", "a1024gb": "a10", "a10040gb": "a100", "h10080gb": "h100"}
ALIASES |= {"4090": "rtx4090", "rtx409024gb": "rtx4090"}
ASSUMED_HOST = Hardware(8, ("avx2",), 64 * 2**30, described=True)
"""What a description leaves unsaid."""
MOST_GPUS, MOST_CORES = 1024, 65536

_TIMES = r"\s*[x\N{MULTIPLICATION SIGN}*]\s*"
_COUNTED = (
    re.compile(rf"(?P<count>\d+){_TIMES}(?P<name>.+)"),
    re.compile(rf"(?P<name>.*\d\S*?)(?:{_TIMES}|\s*:\s*)(?P<count>\d+)"),
    re.compile(r"(?P<count>\d+)\s+(?P<name>[a-z].*)"),
)


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.lower())


def _preset(name: str) -> Gpu | None:
    key = re.sub(r"^(nvidia|tesla|geforce)+", "", _letters_and_digits(name))
    return next((gpu for gpu in PRESETS if _letters_and_digits(gpu.name) == ALIASES.get(key, key)), None)


def _counted_preset(text: str) -> list[Gpu]:
    """`A100`, `2xA100`, `A100 x 2` or `A100:2`."""
    matches = filter(None, (pattern.fullmatch(text.strip().lower()) for pattern in _COUNTED))
    readings = [*((match["name"], match["count"]) for match in matches), (text, "1")]
    name, count = next((reading for reading in readings if _preset(reading[0])), readings[0])
    if (gpu := _preset(name)) is None:
        names = [gpu.name for gpu in PRESETS]
        raise ValueError(
            f"no preset is called {name.strip()!r}{nearest_name(name.upper(), names).rstrip('?')}. The presets are "
            f"{', '.join(names)}, with a count as in 2xA100; describe any other machine in a .yaml or .json file"
        )
    return [gpu] * whole_number(count, "the number of GPUs", MOST_GPUS)


def _size(value: Any, what: str) -> int:
    if not isinstance(value, str | int | float):
        raise ValueError(f"{what} must be a size such as '16GB', not {reprlib.repr(value)}")
    size = parse_size(value, what)
    if size < 10**6:
        raise ValueError(f"{what} is {value!r}, which is only {size:,} bytes; give the unit, as in '16GB'")
    return size


def _bandwidth(value: Any) -> int | None:
    rate = re.sub(r"(?i)\s*/\s*s\s*$", "", value) if isinstance(value, str) else value
    return None if value is None else _size(rate, "bandwidth")


def _gpus(entry: Any) -> list[Gpu]:
    if isinstance(entry, str) or type(entry) is int:
        return _counted_preset(str(entry))
    fields = known_fields(entry, ("name", "count", "memory", "compute_capability", "bandwidth"), "a GPU")
    name = fields.get("name") or "GPU"
    name = unicodedata.normalize("NFKC", name) if isinstance(name, str) else name
    if not isinstance(name, str | int) or not str(name).isprintable():
        raise ValueError(f"a GPU's name must be one line of text, not {reprlib.repr(name)}")
    preset = _preset(str(name))
    fields = (preset.to_dict() if preset else {}) | fields
    for needed in ("memory", "compute_capability"):
        if fields.get(needed) is None:
            raise ValueError(f"the GPU {name!r} is no preset, so it needs `{needed}`")
    memory, capability = _size(fields["memory"], "a GPU's memory"), parse_capability(fields["compute_capability"])
    gpu = Gpu(preset.name if preset else str(name).strip(), memory, capability, _bandwidth(fields.get("bandwidth")))
    return [gpu] * whole_number(fields.get("count", 1), "a GPU's count", MOST_GPUS)


def _instruction_sets(listed: Any) -> tuple[str, ...]:
    names = re.split(r"[,;\s]+", listed.strip()) if isinstance(listed, str) else listed
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"instruction_sets must be a list of names, not {reprlib.repr(listed)}")
    known = {_letters_and_digits(name): name for name in NOTABLE_INSTRUCTION_SETS} | {"avx512": "avx512_f"}
    for name in filter(None, names):
        if _letters_and_digits(name) not in known:
            raise ValueError(f"instruction_sets takes {', '.join(NOTABLE_INSTRUCTION_SETS)}; got {name!r}")
    return tuple(known[_letters_and_digits(name)] for name in names if name)


def _from_fields(given: Mapping[Any, Any]) -> Hardware:
    # A plan and the doctor's report both hold a description under this key.
    given = next((value for key, value in given.items() if plain_name(key) == "hardware"), given)
    fields = known_fields(given, ("cores", "instruction_sets", "memory", "bandwidth", "gpus"), "a machine")
    entries = fields.get("gpus") or []
    gpus = tuple(gpu for entry in (entries if isinstance(entries, list) else [entries]) for gpu in _gpus(entry))
    if not gpus and "memory" not in fields:
        raise ValueError("a machine needs `memory` or `gpus`")
    return Hardware(
        whole_number(fields.get("cores", ASSUMED_HOST.cores), "cores", MOST_CORES),
        _instruction_sets(fields.get("instruction_sets", ASSUMED_HOST.instruction_sets)),
        _size(fields.get("memory", ASSUMED_HOST.memory), "memory"),
        gpus,
        _bandwidth(fields.get("bandwidth")),
        described=True,
    )


def resolve_hardware(hardware: Hardware | Mapping[str, Any] | str | os.PathLike[str] | None) -> Hardware:
    """This machine for `None`; otherwise a preset, a file, or a mapping with a file's fields."""
    if hardware is None:
        return this_machine()
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, Mapping):
        return _from_fields(hardware)
    if not isinstance(hardware, str | os.PathLike) or "\0" in str(hardware):
        raise ValueError(f"hardware must be a preset such as '2xA100', a file or a mapping, not {hardware!r}")
    if isinstance(hardware, str) and not (Path(hardware).suffix.lower() in EXTENSIONS or os.path.isfile(hardware)):
        return dataclasses.replace(ASSUMED_HOST, gpus=tuple(_counted_preset(hardware)))
    fields = read_document(hardware)
    try:
        return _from_fields(fields)
    except ValueError as error:
        raise ValueError(f"{hardware}: {error}") from None


def on_device(hardware: Hardware, device: str | None) -> Hardware:
    """The part of a machine that `cpu`, `cuda` or `cuda:N` names. `auto` and `None` name all of it."""
    if device is None or device == "auto":
        return hardware
    if device == "cpu":
        return dataclasses.replace(hardware, gpus=())
    index = int(device.partition(":")[2] or 0)
    if index >= len(hardware.gpus):
        raise ValueError(f"the machine has {len(hardware.gpus) or 'no'} GPUs, so there is no {device}")
    return dataclasses.replace(hardware, gpus=(hardware.gpus[index],))
