"""`save_pretrained` leaves the old model or the new one, and the folder's other files."""

import contextlib
import json
import os
import resource
import shutil

import pytest
import torch
from published import fails, files_in, metadata
from safetensors.torch import save_file
from tiny import logits, saved, tiny_model
from transformers import AutoModelForCausalLM

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.checkpoint.publishing import upload
from hf_lowbit.checkpoint.publishing.output import staged_files

WHOLE, SHARDED = "1GB", "60kB"


def packed(bits=4, gain=1):
    model = quantize(tiny_model(num_hidden_layers=1), LowBitConfig(bits))
    model.model.norm.weight.data *= gain
    return model


def logits_in(folder, **options):
    return logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options))


@contextlib.contextmanager
def snapshots(folder, monkeypatch):
    """Copies of the folder as a kill would leave it before each step that changes what its names stand for."""
    taken = []

    def spy(function):
        def step(path, *arguments, **options):
            target = os.fspath(arguments[0] if arguments else path)
            if os.path.dirname(target) == str(folder) and not os.path.basename(target).startswith("."):
                taken.append(shutil.copytree(folder, folder.with_name(f"killed-{len(taken)}")))
            return function(path, *arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, spy(getattr(os, name)))
        yield taken


@pytest.mark.parametrize(
    ("old_size", "new_size", "variant"),
    [(WHOLE, SHARDED, None), (SHARDED, SHARDED, None), (SHARDED, WHOLE, None), (WHOLE, SHARDED, "tuned")],
)
def test_a_kill_at_any_step_leaves_one_whole_model(tmp_path, monkeypatch, old_size, new_size, variant):
    old, new, folder = packed(), packed(4 if variant else 8, gain=2), tmp_path / "out"
    if variant:
        default = logits_in(saved(packed(gain=3), folder))
    old.save_pretrained(folder, max_shard_size=old_size, variant=variant)
    (folder / "notes.txt").write_text("mine")
    with snapshots(folder, monkeypatch) as killed:
        new.save_pretrained(folder, max_shard_size=new_size, variant=variant)
    found = [logits_in(copy, variant=variant) for copy in (*killed, folder)]
    is_new = [torch.equal(each, logits(new)) for each in found]
    assert all(fresh or torch.equal(each, logits(old)) for fresh, each in zip(is_new, found, strict=True))
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-2]
    assert not variant or all(torch.equal(logits_in(copy), default) for copy in (*killed, folder))
    if not variant:
        monkeypatch.setenv("HF_TOKEN", "hf_unused")
        monkeypatch.setattr(upload, "HfApi", None)
        assert "was interrupted" in fails("quantize", killed[-2], "--push-to-hub", "user/packed")
    # The next save keeps what the killed one's model is read from until it has replaced it.
    with full_disk(), pytest.raises(OSError, match="left as it was"):
        old.save_pretrained(killed[-2], variant=variant)
    assert torch.equal(logits_in(killed[-2], variant=variant), logits(new))
    new.save_pretrained(killed[-2], max_shard_size=new_size, variant=variant)
    assert files_in(killed[-2]) == files_in(folder) and (folder / "notes.txt").read_text() == "mine"


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_fails_changes_nothing(tmp_path):
    before, model = files_in(saved(packed(), tmp_path, max_shard_size=SHARDED)), packed(8)
    with full_disk(), pytest.raises(OSError, match=r"left as it was.*too large"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="distributed_checkpoint=True"):
        model.save_pretrained(tmp_path, distributed_checkpoint=True)
    assert files_in(tmp_path) == before and sorted(os.listdir(tmp_path)) == sorted(before)


def test_the_working_directory_on_a_file_system_without_links(tmp_path, monkeypatch):
    def unsupported(*arguments, **options):
        raise OSError("no links here")

    monkeypatch.chdir(saved(packed(8), tmp_path))
    monkeypatch.setattr(os, "link", unsupported)
    (model := packed()).save_pretrained(".")
    assert torch.equal(logits_in("."), logits(model))


def test_a_save_widens_no_mode(tmp_path):
    for path in saved(packed(), tmp_path).iterdir():
        path.chmod(0o600)
    packed(8).save_pretrained(tmp_path)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_generation_settings_that_only_a_strict_check_minds_are_saved(tmp_path):
    model = packed()
    own = model.generation_config
    settings = {"temperature": 0.6, "top_k": 5, "early_stopping": True, "pad_token_id": -1, "output_scores": True}
    vars(own).update(settings)
    model.save_pretrained(tmp_path)
    assert vars(AutoModelForCausalLM.from_pretrained(tmp_path).generation_config).items() >= settings.items()
    assert model.generation_config is own
    own.max_new_tokens = -1  # which would not load
    with pytest.raises(ValueError, match="max_new_tokens"):
        model.save_pretrained(tmp_path)


def test_a_stale_shard_index_is_not_read_and_goes_with_the_next_save(tmp_path):
    model, index = packed(), tmp_path / "model.safetensors.index.json"
    model.save_pretrained(tmp_path)
    index.write_text(json.dumps({"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}))
    assert torch.equal(logits_in(tmp_path), logits(model))
    model.save_pretrained(tmp_path)
    assert not index.exists()


def test_a_short_card_names_the_plugin_and_replaces_no_one_s_words(tmp_path):
    model, card = packed(), tmp_path / "README.md"
    text = (saved(model, tmp_path) / card.name).read_text()
    assert "import hf_lowbit" in text and "lowbit" in metadata(text)["tags"]
    for content in (f"{text}\nMy words.\n".encode(), b"---\nlicense: [\n---\nCaf\xe9\r\n", b""):
        card.write_bytes(content)
        model.save_pretrained(tmp_path)
        assert card.read_bytes() == content


def test_a_kill_never_leaves_new_weights_with_the_old_tokenizer(tmp_path, monkeypatch):
    def write(version):
        with staged_files(tmp_path / "out", is_complete=True) as stage:
            for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
                (stage / name).write_text(json.dumps({"version": version}))
            save_file({"weight": torch.zeros(1)}, stage / "model.safetensors")

    write(1)
    with snapshots(tmp_path / "out", monkeypatch) as killed:
        write(2)
    found = set()
    for folder in (*killed, tmp_path / "out"):
        with contextlib.suppress(json.JSONDecodeError):
            found.add(tuple(json.loads(path.read_text())["version"] for path in folder.glob("[ct]*.json")))
    assert found == {(1, 1, 1), (2, 2, 2)}
