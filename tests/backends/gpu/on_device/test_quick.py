"""The first stage: one layer on every route, under repetition, on two streams and in a graph."""

import pytest
import torch
from conformance import Case, build, check
from gpu_conformance import run_case
from gpu_host import DEVICE, MARKS, RUN, needs_gpu, sized
from tiny import relative_error

from hf_lowbit import backends
from hf_lowbit.backends import RunOptions
from hf_lowbit.backends.gpus import gpu_of
from hf_lowbit.backends.triton.backend import triton_routes

pytestmark = MARKS


def layer(rows):
    """Few outputs and many inputs, so that it is split."""
    return Case(4, 64, False, torch.float16, rows, *sized((1024, 11008), (16, 512)))


def test_every_route():
    run_case(layer(3), triton_routes(gpu_of(DEVICE), torch.float16).possible, DEVICE)


@pytest.mark.parametrize("rows", sized([1, 15, 41, 127, 301], [1, 3]))
def test_a_split_product_is_right_and_the_same_every_time(rows):
    inputs, weight, bias = build(layer(rows), DEVICE)
    first = backends.matmul(inputs, weight, bias, RUN)
    assert relative_error(first, backends.matmul(inputs.float(), weight, bias, RunOptions("reference"))) < 2e-3
    for _ in range(sized(300, 1)):
        # Other inputs in between, or a stale partial sum would hold the right value.
        backends.matmul(-inputs, weight, bias, RUN)
        assert torch.equal(backends.matmul(inputs, weight, bias, RUN), first)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 7])
def test_graphs_and_streams_overlap_without_sharing_a_workspace(rows):
    """Capturing fails on any synchronisation, and misses any launch that is not on the current stream."""
    inputs, weight, bias = build(layer(rows), DEVICE)
    backends.matmul(inputs, weight, bias, RUN)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = backends.matmul(inputs, weight, bias, RUN)
    others, streams, results = inputs.normal_() * -2, [torch.cuda.Stream() for _ in range(3)], []
    expected = [backends.matmul(rows, weight, bias, RUN) for rows in (inputs, others, inputs)]
    check(expected[0], inputs, weight, bias, operand_dtype=torch.float16)
    torch.cuda.synchronize()
    work = [
        lambda: graph.replay() or captured.clone(),
        lambda: backends.matmul(others, weight, bias, RUN),
        lambda: backends.matmul(inputs, weight, bias, RUN),
    ]
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1 << 28)  # so that the launches pile up, and then run together
    for stream, call in 100 * [*zip(streams, work, strict=True)]:
        with torch.cuda.stream(stream):
            results.append(call())
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, 100 * expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    inputs, weight, bias = build(layer(1), "cuda:1")
    check(backends.matmul(inputs, weight, bias, RUN), inputs, weight, bias)
    assert torch.cuda.current_device() == 0
