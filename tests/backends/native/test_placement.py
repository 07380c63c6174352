"""Huge pages and NUMA nodes, as the kernel reports them."""

import mmap
import os
import re
from pathlib import Path

import pytest
import torch
from tiny import load, logits, saved, tiny_model

from hf_lowbit import LowBitConfig, quantize
from hf_lowbit.backends.native import huge_pages, numa
from hf_lowbit.backends.native.huge_pages import HUGE_PAGE

pytestmark = pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's THP")
needs_numa = pytest.mark.skipif(not numa.usable_nodes(), reason="the NUMA calls are absent or forbidden")


def mapping_at(address):
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(bound, 16) for bound in entry.split()[0].split("-"))
        if start <= address < end:
            return entry


@pytest.fixture
def mapped(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * (4 * HUGE_PAGE // 256))
    return torch.from_file(str(tmp_path / "bytes"), size=4 * HUGE_PAGE, dtype=torch.uint8)


def test_a_packed_checkpoint_stays_mapped_and_asks_for_huge_pages(tmp_path):
    # Each weight is smaller than a huge page.
    model = tiny_model(hidden_size=256, intermediate_size=4096)
    model = quantize(model, LowBitConfig(8, compute_dtype="float32"))
    opened = load(saved(model, tmp_path))
    addresses = sorted(layer.mlp.up_proj.packed().data.data_ptr() for layer in opened.model.layers)
    entry = mapping_at(addresses[0])
    assert "model.safetensors" in entry and "hg" in entry.partition("VmFlags:")[2].split()
    assert torch.equal(logits(opened), logits(model))


def test_memory_between_weights_is_left_alone(mapped):
    parts = mapped[-mapped.data_ptr() % HUGE_PAGE :].split(HUGE_PAGE)[:3]
    huge_pages.place_weights([*parts[0].chunk(2), parts[2], parts[2], torch.empty(HUGE_PAGE, device="meta")])
    assert [" hg" in mapping_at(part.data_ptr()).partition("VmFlags:")[2] for part in parts] == [True, False, True]


@needs_numa
def test_the_kernel_places_every_page_of_an_unread_file(monkeypatch, mapped):
    monkeypatch.setattr(numa, "PAGES_IN_A_CALL", 300)
    start, nodes = mapped.data_ptr(), numa.usable_nodes()
    assert numa.interleave(start, start + mapped.nbytes, nodes[:1], HUGE_PAGE) == mapped.nbytes // mmap.PAGESIZE
    assert numa.interleave(start, start + mapped.nbytes, [numa.MOST_NODES - 1], HUGE_PAGE) == 0
    assert (mapped.view(-1, 256) == torch.arange(256)).all()


@needs_numa
def test_a_node_without_one_of_our_processors_is_not_used(monkeypatch):
    monkeypatch.setattr(numa.os, "sched_getaffinity", lambda _: {1 << 20})
    assert numa.usable_nodes() == []


@pytest.mark.parametrize("nodes", [[], [0], [0, 2]])
def test_only_several_nodes_take_huge_pages_in_turn(monkeypatch, mapped, nodes):
    asked = []

    def move_pages(name, process, count, pages, wanted, *_):
        asked.extend((numa.ctypes.c_int * count).from_address(wanted))
        return True

    monkeypatch.setattr(numa, "usable_nodes", lambda: nodes)
    monkeypatch.setattr(numa, "_call", move_pages)
    huge_pages.place_weights([mapped[-mapped.data_ptr() % HUGE_PAGE :][: 2 * HUGE_PAGE]])
    in_turn = torch.tensor(nodes if len(nodes) > 1 else []).repeat_interleave(HUGE_PAGE // mmap.PAGESIZE).tolist()
    assert asked in (in_turn, in_turn[::-1])


def test_a_file_from_disk_gets_huge_pages_though_the_loader_reads_it_first(tmp_path):
    path, size = tmp_path / "bytes", 8 * HUGE_PAGE
    path.write_bytes(bytes(size))

    def huge_kib(before_loading):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            before_loading(file)
        loaded = torch.from_file(str(path), size=size, dtype=torch.uint8)
        loaded[:: HUGE_PAGE // 2].max()
        return int(re.search(r"FilePmdMapped: +(\d+)", mapping_at(loaded.data_ptr()))[1])

    def advise_and_read(file):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory.read()

    if not huge_kib(advise_and_read):
        pytest.skip("this file system has no huge pages")
    assert huge_kib(lambda _: huge_pages.read_into_huge_pages([str(path)], size)) > 0


def test_files_that_do_not_fit_in_memory_are_not_read(monkeypatch, tmp_path):
    (path := tmp_path / "bytes").write_bytes(bytes(100))
    opened, real = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *args, **kwargs: opened.append(args) or real(*args, **kwargs))
    for room, count in ((199, 0), (200, 2)):
        huge_pages.read_into_huge_pages([str(path)] * 2, room)
        assert len(opened) == count


def test_small_tensors_share_huge_pages_and_each_gives_back_only_its_own_memory(monkeypatch):
    monkeypatch.setattr(huge_pages, "_arena", huge_pages._Arena())
    monkeypatch.setattr(huge_pages, "ARENA_BYTES", HUGE_PAGE)
    like = torch.empty(3, 200_001, dtype=torch.int8)
    tensors = [huge_pages.on_huge_pages(like).fill_(value) for value in range(1, 8)]
    start = tensors[0].data_ptr()
    assert start % HUGE_PAGE == 0 and start < tensors[2].data_ptr() < start + HUGE_PAGE
    assert " hg" in mapping_at(start).partition("VmFlags:")[2]
    assert tensors[0].untyped_storage().nbytes() == like.nbytes  # or saving one would save its neighbours
    freed, view = tensors.pop(1).data_ptr(), tensors.pop(1)[1]
    assert re.search(r"Rss: +0 kB", mapping_at(freed))
    assert [tensor.unique().tolist() for tensor in (view, *tensors)] == [[3], [1], [4], [5], [6], [7]]
