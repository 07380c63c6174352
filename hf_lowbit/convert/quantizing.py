"""`hf-lowbit quantize`: from any other model to a complete packed folder, and on to the Hub."""

import dataclasses
import gc
import json
import shlex
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from hf_lowbit.config import COMPUTE_DTYPES, LowBitConfig
from hf_lowbit.convert import companions
from hf_lowbit.hf.adapters import ADAPTER_CONFIG, read_settings
from hf_lowbit.interop.pretrained import load_config, load_model, load_tokenizer
from hf_lowbit.interop.readers import gguf_named
from hf_lowbit.publish import contents
from hf_lowbit.publish.card import Evaluation, describe, inherited_metadata, is_full
from hf_lowbit.publish.card_text import Card
from hf_lowbit.publish.output import replace_text, staged_folder, writing
from hf_lowbit.publish.upload import Destination, refuse_interrupted, upload
from hf_lowbit.recipe.skeleton import packed_config, read_config
from hf_lowbit.text.sizes import format_size, parse_size


@dataclasses.dataclass(frozen=True)
class Evaluator:
    data_name: str
    measure: Callable[[Path], Evaluation]
    """Takes the packed folder."""


@dataclasses.dataclass(frozen=True)
class Published:
    folder: str
    bytes: int
    float_bytes: int | None = None
    evaluation: Evaluation | None = None
    url: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"evaluation": self.evaluation and self.evaluation.figures}

    def __str__(self) -> str:
        before = f", from {format_size(self.float_bytes)}" if self.float_bytes else ""
        lines = [f"{self.folder}: {format_size(self.bytes)} of weights{before}"]
        for name, ours, theirs in self.evaluation.rows if self.evaluation else ():
            lines.append(f"{name}: {ours}" + (f" (float: {theirs})" if theirs else ""))
        return "\n".join(lines + ([f"pushed: {self.url}"] if self.url else []))


def _command(config: LowBitConfig, base_model: str | None, data_name: str | None) -> str:
    """The command that makes the same weights, with no local path in it."""
    words = ["hf-lowbit", "quantize", base_model or "MODEL", "OUT", "--bits", str(config.bits)]
    for field in ("group_size", "embedding_bits", "max_size", "codebook", "compute_dtype"):
        if (value := getattr(config, field)) != getattr(LowBitConfig(), field):
            words += [f"--{field.replace('_', '-')}", str(value).removeprefix("torch.")]
    for name in config.modules_to_not_convert or ():
        words += ["--skip", name]
    if config.overrides:
        words += ["--overrides", json.dumps(config.overrides)]
    if config.calibration is not None:
        words += ["--calibration", "self" if config.calibration == "self" else "FILE"]
    return shlex.join(words + ["--portable"] * config.portable + (["--eval", data_name] if data_name else []))


def _stored_dtype(name: str, config: LowBitConfig, options: dict[str, Any]) -> dict[str, torch.dtype]:
    """Nothing runs unless it calibrates, so this machine's fastest dtype has no business in the checkpoint."""
    source = load_config(name, options.get("trust_remote_code", False), revision=options.get("revision"))
    if packed_config(source) is not None:
        raise ValueError(f"{name} is already quantized; start from the float model")
    is_free = config.compute_dtype == "auto" and config.calibration is None
    return {"dtype": source.dtype} if is_free and source.dtype in COMPUTE_DTYPES.values() else {}


def _float_base(adapter: Path, trust_remote_code: bool) -> tuple[str, str | None]:
    """The name and revision of the model that an adapter goes into."""
    settings = read_settings(adapter)
    name, revision = settings["base_model_name_or_path"], settings.get("revision")
    try:
        config = read_config(name, trust_remote_code, revision=revision)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot open {name}, which {adapter / ADAPTER_CONFIG} names as its base: {error}") from error
    if (packed := packed_config(config)) is None:
        if getattr(config, "quantization_config", None):
            raise ValueError(
                f"the adapter's base {name} is another tool's quantized checkpoint. Set base_model_name_or_path in "
                f"{adapter / ADAPTER_CONFIG} to the float model that it came from."
            )
        return name, revision
    if packed.record is None or not contents.is_hub_id(packed.record.base_model):
        raise ValueError(
            f"the adapter's base {name} is packed, and does not say which float model it came from. Set "
            f"base_model_name_or_path in {adapter / ADAPTER_CONFIG} to that model, or merge with `merge_and_unload()` "
            "and call `hf_lowbit.quantize`."
        )
    warnings.warn(
        f"The adapter's base {name} is packed, so it is merged into {packed.record.base_model}, which that came from. "
        "Any change that the base had since, such as an earlier fine-tune, is left out. To keep one, merge with "
        "`merge_and_unload()` and call `hf_lowbit.quantize`.",
        stacklevel=3,
    )
    return str(packed.record.base_model), None


def push_folder(folder: str, to: Destination, from_hub: Collection[str] = ()) -> Published:
    """Uploads the checkpoint, tokenizer, licence and card, and files that came from the Hub. Others may be private."""
    path = Path(folder)
    if not contents.is_packed(path) or not contents.weight_bytes(path):
        raise ValueError(f"{folder} is not a packed checkpoint; to quantize it, name an output folder too")
    to.check()
    refuse_interrupted(path)
    has_code = b'"auto_map"' in (path / contents.CONFIG).read_bytes()
    extras, names = (*contents.LICENCE_FILES, "custom_generate/*", *["*.py"] * has_code), contents.list_files(path)
    files = {name for name in names if contents.is_checkpoint_file(name) or contents.is_one_of(name, extras)}
    files.update(companions.pipeline_files(path), set(from_hub).intersection(names))
    card = Card.read(path / contents.CARD)
    if not is_full(card):
        raise ValueError(f"{folder} has no full card; load it and call `model.push_to_hub`, which makes one")
    if kept := [name for name in names if name not in files and name != contents.CARD and "/." not in f"/{name}"]:
        listed = ", ".join(kept[:5]) + (f" and {len(kept) - 5} more" if len(kept) > 5 else "")
        warnings.warn(f"Not pushed, in case they are private: {listed}. `hf upload` adds a file.", stacklevel=2)
    commit = upload(to, path, sorted(files), lambda _: card)
    return Published(folder, contents.weight_bytes(path), url=commit.pr_url or commit.commit_url)


def quantize_to_folder(
    name: str,
    out: str,
    config: LowBitConfig,
    *,
    overwrite: bool,
    max_shard_size: str,
    evaluator: Evaluator | None = None,
    to: Destination | None = None,
    **options: Any,
) -> Published:
    """Whatever fails once the checkpoint is written, measuring or uploading, leaves it in place."""
    shard_bytes, card_path = parse_size(max_shard_size, "the shard size"), Path(out, contents.CARD)
    if to is not None:
        to.check()
        to.refuse_to_replace(None if Path(name).is_dir() else name)
    gguf = gguf_named(name)
    given = companions.fetch(name) if gguf is None else companions.Companions(Path(gguf.paths({})[0]).parent)
    sources, base = {name: given}, name
    if is_adapter := gguf is None and (given.folder / ADAPTER_CONFIG).is_file():
        if (given.folder / contents.CONFIG).is_file() and any(given.folder.glob("model*.safetensors")):
            raise ValueError(f"{name} holds both a model and an adapter; move one of them to a folder of its own")
        config = config.merging(given.folder)
        base, options["revision"] = _float_base(given.folder, options.get("trust_remote_code", False))
        sources = {base: companions.fetch(base, options["revision"])} | sources
    options = _stored_dtype(base, config, options) | options

    def card_text(evaluation: Evaluation | None) -> str:
        command = _command(
            config, "ADAPTER" if is_adapter else base_model, evaluator.data_name if evaluator and evaluation else None
        )
        card = description.card(size, evaluation, command).over(Card.read(card_path))
        return str(card.located_at(Path(out).resolve().name))

    for source in sources.values():
        if source.folder.resolve().is_relative_to(Path(out).resolve()):
            raise ValueError(f"{out} holds the input, which is never overwritten; choose another folder")
    with staged_folder(out, sources[base].folder, overwrite=overwrite) as folder:
        # Whatever can fail without the model does so now, not after the work.
        Card.read(card_path)
        tokenizer = None if gguf is None else load_tokenizer(name)
        with writing(out):
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
                contents.scrub(folder / "tokenizer_config.json")
            for source in sources.values():
                # An adapter's own tokenizer replaces the base's as a whole.
                for stale in contents.stale_files(contents.list_files(folder), source.names):
                    (folder / stale).unlink()
                source.copy_to(folder)
        model = load_model(base, config, **options)
        if config.bits != "auto":  # another tool's checkpoint may have kept its own
            config = config.replace(bits=model.config.quantization_config.bits)
        if is_adapter:
            model.hf_quantizer.quantization_config.record.base_model = None  # these are not that model's weights
        with writing(out):
            model.save_pretrained(folder, max_shard_size=shard_bytes)
            description = describe(
                model, contents.list_files(folder), inherited_metadata([base, name, gguf and gguf.repository])
            )
            base_model, size = description.metadata.get("base_model"), contents.weight_bytes(folder)
            replace_text(folder / contents.CARD, card_text(None))
    del model
    gc.collect()

    result = Published(out, size, description.source_bytes)
    try:
        if evaluator is not None:
            result = dataclasses.replace(result, evaluation=evaluator.measure(Path(out)))
            replace_text(card_path, card_text(result.evaluation))
        from_hub = [one for origin, source in sources.items() if not Path(origin).is_dir() for one in source.names]
        return result if to is None else dataclasses.replace(result, url=push_folder(out, to, from_hub).url)
    except Exception as error:
        again = shlex.join(["hf-lowbit", "quantize", out, *to.flags()]) if to else None
        advice = f" To push it as it is: {again}" if again else ""
        raise OSError(f"{error}\nThe checkpoint is whole, in {out}.{advice}") from error
