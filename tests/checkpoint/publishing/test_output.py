"""`quantize` and `export` lose nothing: not their input, not the old output, not the user's own files."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from published import fails, files_in, float_checkpoint, succeeds
from tiny import load, logits, tiny_model

from hf_lowbit.checkpoint.publishing import output

FILE_LIMIT = 50_000
"""More than any of the tiny model's files but its weights."""


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    succeeds("quantize", float_checkpoint(folder / "float"), folder / "packed", "--portable")
    succeeds("quantize", folder / "float", folder / "out", "--bits", 2, "--max-shard-size", "40kB")
    return folder


@pytest.fixture(autouse=True)
def here(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


COMMANDS = pytest.mark.parametrize(
    ("command", "source"),
    [(["quantize"], "float"), (["export", "--format", "float"], "packed")],
    ids=["quantize", "export"],
)


@COMMANDS
def test_only_overwrite_replaces_and_other_files_stay(tmp_path, command, source):
    (tmp_path / "out/.git").mkdir()
    mine = {".git/config.json": b"mine", "notes.txt": b"mine"}
    for name, content in mine.items():
        (tmp_path / "out" / name).write_bytes(content)
    (tmp_path / "out/modules.json").write_text("[]")  # the old model's pipeline, which must not meet the new one
    with open("out/README.md", "a") as card:
        card.write("\nMy words.\n")
    before = files_in(".")
    assert "--overwrite" in fails(*command, source, "out") and files_in(".") == before
    succeeds(*command, source, "out", "--overwrite")
    succeeds(*command, source, "fresh/out")
    found, expected = files_in("out"), files_in("fresh/out") | mine
    assert found.pop("README.md") == expected.pop("README.md") + b"\nMy words.\n" and found == expected
    assert sorted(os.listdir()) == ["float", "fresh", "out", "packed"]


@COMMANDS
def test_the_input_is_never_overwritten(tmp_path, command, source):
    os.symlink(source, "link")
    os.mkdir("links")
    for name in os.listdir(source):
        os.symlink(tmp_path / source / name, f"links/{name}")
    before = files_in(".")
    for name, out in (
        (source, source),
        (source, "link"),
        ("link", f"out/../{source}/"),
        (source, "."),
        ("links", source),
    ):
        assert "holds the input" in fails(*command, name, out, "--overwrite")
    assert files_in(".") == before


def test_places_that_cannot_be_replaced(tmp_path, monkeypatch):
    os.makedirs("home/documents")
    assert "holds other folders" in fails("quantize", "float", "home", "--overwrite")
    (tmp_path / "out/model.tuned.safetensors").touch()
    assert "also holds model.tuned.safetensors" in fails("quantize", "float", "out", "--overwrite")
    assert "is a file" in fails("quantize", "float", "out/README.md", "--overwrite")
    assert "cannot write in" in fails("quantize", "float", "out/README.md/inner")
    monkeypatch.chdir("home/documents")
    succeeds("quantize", tmp_path / "float", ".")
    assert torch.equal(logits(load(".")), logits(load(tmp_path / "float")))


def test_the_weights_are_as_readable_as_any_new_file():
    assert os.stat("packed/model.safetensors").st_mode == os.stat("float/LICENSE").st_mode


def test_an_empty_folder_or_a_link_is_filled():
    os.mkdir("empty")
    os.symlink("empty", "link")
    succeeds("quantize", "float", "link")
    assert os.path.islink("link") and torch.equal(logits(load("empty")), logits(load("float")))


@COMMANDS
@pytest.mark.parametrize("out", ["out", "new"])
def test_a_write_that_fails_leaves_everything_as_it_was(command, source, out):
    before, limits = files_in("."), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_LIMIT, limits[1]))
    try:
        error = fails(*command, source, out, "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"cannot write {out}, so it was left as it was" in error and "too large" in error
    assert files_in(".") == before and sorted(os.listdir()) == ["float", "out", "packed"]


def test_killed_while_writing_the_weights(tmp_path):
    before = files_in("out")
    killed_at_the_limit = f"""
import resource, signal, sys
sys.dont_write_bytecode = True  # the limit would truncate it
from hf_lowbit_cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({FILE_LIMIT}, {FILE_LIMIT}))
main(["quantize", "float", "out", "--overwrite"])
"""
    assert subprocess.run([sys.executable, "-c", killed_at_the_limit]).returncode == -signal.SIGXFSZ
    assert files_in("out").items() > before.items() and set(os.listdir("out")) == {*before, ".saving.partial"}
    assert list(tmp_path.glob("out/.saving.partial/**/config.json")), "it was killed before it came to the weights"
    assert torch.equal(logits(load("out")), logits(load("float", bits=2)))
    succeeds("quantize", "float", "out", "--overwrite")
    assert ".saving.partial" not in os.listdir("out")


def test_two_writers_do_not_share_an_output(tmp_path):
    with output.staged_folder("new", tmp_path / "float", overwrite=False) as folder:
        (folder / "first").write_text("whole")
        assert "another process is writing" in fails("quantize", "float", "new")
    assert files_in("new") == {"first": b"whole"}


@COMMANDS
def test_an_adapter_in_the_output_is_not_left_to_load_on_top(tmp_path, command, source):
    (tmp_path / "out/adapter_config.json").write_text("{}")
    before = files_in(".")
    assert "holds a PEFT adapter" in fails(*command, source, "out", "--overwrite") and files_in(".") == before


@COMMANDS
def test_overwrite_replaces_an_export_and_no_other_float_model(command, source):
    shutil.copytree("float", "other")
    succeeds("export", "--format", "float", "packed", "tuned")
    shutil.copytree("tuned", "exported")
    tiny_model().save_pretrained("tuned")
    os.utime("tuned/README.md")  # as when the card is edited afterwards
    os.utime("exported/README.md", (0, 0))  # as a copy may leave it
    before = files_in(".")
    for out in ("other", "tuned"):
        assert "holds a float model" in fails(*command, source, out, "--overwrite")
    assert files_in(".") == before
    succeeds(*command, source, "exported", "--overwrite")


PRIVATE = (
    *("train.jsonl", "id_ed25519", ".env", "data/people.csv", "license.key", "license_plates.txt", "LICENSE_KEY"),
    *("preprocessing_data.py", "train.py", "training_args.bin", "ds_config.json", "1_Pooling/notes.txt"),
    *("text_tokenizer/corpus.txt", "custom_generate/secrets.py"),
)
READ_BY_LOADING = {
    "NOTICE": "",
    "Research_License_v2.md": "",
    "LICENSE-2.0.txt": "",
    "modules.json": '[{"path": "", "type": "step.Step"}, {"path": "1_Pooling", "type": "elsewhere.Pooling"}]',
    "step.py": "",
    "1_Pooling/config.json": "{}",
    "preprocessor_config.json": '{"auto_map": {"AutoProcessor": "reading.Reader"}}',
    "reading.py": "from .words import Words\n",
    "words.py": "VOCAB_FILES_NAMES = {'vocab_file': 'words_v2.txt'}\nDATA = {'train': 'train.jsonl'}\n",
    "words_v2.txt": "",
}


@COMMANDS
def test_only_what_loading_reads_travels_and_no_mode_is_widened(tmp_path, command, source):
    succeeds(*command, source, "bare")
    (tmp_path / source / "README.md").write_text("---\nlicense: other\nlicense_link: Research_License_v2.md\n---\n")
    for name, text in (dict.fromkeys(PRIVATE, "mine") | READ_BY_LOADING).items():
        (path := tmp_path / source / name).parent.mkdir(mode=0o700, exist_ok=True)
        path.write_text(text)
        path.chmod(0o600)
    report = json.loads(succeeds(*command, source, "new", "--json"))
    assert files_in("new").keys() == files_in("bare").keys() | READ_BY_LOADING.keys()
    assert sorted(report["left_out"]) == sorted(PRIVATE)
    assert not any(os.stat(f"new/{name}").st_mode & 0o077 for name in (*READ_BY_LOADING, "1_Pooling"))
    for name in os.listdir("bare"):
        os.chmod(f"bare/{name}", 0o600)
    assert "data/people.csv" in succeeds(*command, source, "bare", "--overwrite")
    assert not any(os.stat(f"bare/{name}").st_mode & 0o077 for name in files_in("bare"))


@COMMANDS
def test_generation_settings_that_only_a_strict_check_minds_are_kept(tmp_path, command, source):
    settings = {"temperature": 0.6, "top_p": 0.9, "length_penalty": 2.0, "output_scores": True}
    (tmp_path / source / "generation_config.json").write_text(json.dumps(settings))
    succeeds(*command, source, "new")
    assert json.loads(files_in("new")["generation_config.json"]).items() >= settings.items()
