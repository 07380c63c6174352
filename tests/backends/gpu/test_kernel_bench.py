"""`hf-lowbit bench --kernels` and `--tune`. Nothing here asserts a speed."""

import json

import pytest
import torch
from tiny import saved, tiny_model

from hf_lowbit import backends
from hf_lowbit.backends import dispatch
from hf_lowbit.backends.triton.backend import triton_routes
from hf_lowbit.formats.scheme import Scheme
from hf_lowbit_cli import main
from hf_lowbit_cli.bench import kernel_timing, kernel_tuning


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(kernel_timing, "CPU_CACHE_BYTES", 1 << 13)


def bench(*arguments):
    return main(["bench", "--device", "cpu", "--rounds", "1", *map(str, arguments)])


def test_kernel_grid(tmp_path, capsys):
    assert bench("--kernels", "--shapes", "64x256,20x100", "--rows", "4,1", "--output", tmp_path / "new") == 0
    report, printed = json.loads((tmp_path / "new" / "kernels.json").read_text()), capsys.readouterr().out
    cells = {(cell["bits"], cell["out_features"], cell["rows"]): cell for cell in report["cells"]}
    assert set(cells) == {(bits, outputs, rows) for bits in (2, 4) for outputs in (64, 20) for rows in (1, 4)}
    cell = cells[4, 64, 1]
    assert (cell["backend"], cell["weight_bytes"]) == ("cpu", Scheme.for_shape((64, 256), 4, 64).nbytes)
    assert cell["over_float"] == cell["float_seconds"] / cell["seconds"] and f"{cell['over_float']:.2f}" in printed
    assert cell["bandwidth_share"] == pytest.approx(cell["weight_bytes"] / cell["seconds"] / report["bandwidth"])
    assert (
        cell["int4_seconds"] > 0 and cells[4, 20, 1]["int4_seconds"] is None and "int4 operator is left out" in printed
    )
    assert (tmp_path / "new" / "kernels.png").read_bytes().startswith(b"\x89PNG")


def test_weights_rotate_through_more_memory_than_the_cache(tmp_path, monkeypatch):
    used, matmul = {}, backends.matmul

    def spy(inputs, weight, *rest):
        used[weight.data.data_ptr()] = weight.data.nbytes
        return matmul(inputs, weight, *rest)

    monkeypatch.setattr(backends, "matmul", spy)
    assert bench("--kernels", "--shapes", "16x256", "--rows", "1", "--bits", "4", "--output", tmp_path) == 0
    assert sum(used.values()) >= 4 * kernel_timing.CPU_CACHE_BYTES


def test_a_wrong_product_is_an_error_and_not_a_figure(tmp_path, monkeypatch, capsys):
    matmul = backends.matmul
    monkeypatch.setattr(backends, "matmul", lambda *arguments: matmul(*arguments) * 1.05)
    assert bench("--kernels", "--shapes", "16x256", "--output", tmp_path) == 1
    assert "is wrong" in capsys.readouterr().err and not (tmp_path / "kernels.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tune"], "needs a GPU"),
        (["--kernels", "some/model"], "take no MODEL"),
        (["--kernels", "--tune"], "a run of its own"),
        (["--kernels", "--bits", "9"], "bits must be"),
        (["--kernels", "--bits", "auto"], "needs a MODEL"),
        (["--kernels", "--device", "cuda:99"], "there is no cuda:99"),
    ],
)
def test_bad_requests(arguments, message, capsys):
    assert bench(*arguments) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("source", ["shapes", pytest.param("model", marks=pytest.mark.slow)])
def test_tuning_records_the_fastest_route(source, interpreter, pretend, monkeypatch, tmp_path, capsys):
    gpu = pretend((9, 0), installed=("triton",))
    monkeypatch.setattr(kernel_timing, "MOST_COPIES", 1)
    monkeypatch.setattr(kernel_tuning, "ROWS", (1, 2))
    fields = dict(hidden_size=64, intermediate_size=64, num_key_value_heads=4, num_hidden_layers=1, vocab_size=64)
    what = ["--shapes", "64x64"] if source == "shapes" else [saved(tiny_model(**fields), tmp_path / "model")]
    assert bench("--tune", *what, "--bits", "4", "--group-size", "32", "--compute-dtype", "float16", "--json") == 0
    layer = json.loads(capsys.readouterr().out)["layers"][0]
    found = dispatch.dispatch_for(Scheme.for_shape((64, 64), 4), gpu, torch.float16, triton_routes(gpu, torch.float16))
    assert found.measured and str(found) == layer["dispatch"]
    for rows, seconds in layer["seconds"].items():
        assert set(seconds) == {"decode", "batch", "dense"}
        assert found.route(int(rows)) == min(seconds, key=seconds.get)
