"""A simulation of decoding on many threads. It knows nothing of the memory bandwidth that real cores share."""

import collections
import ctypes
import functools
import heapq
import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import common
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache, PreTrainedModel

from hf_lowbit import LowBitConfig, compat
from hf_lowbit.backends import native
from hf_lowbit.backends.native import abi
from hf_lowbit.backends.native.huge_pages import on_huge_pages
from hf_lowbit.engine import add_acceleration
from hf_lowbit.engine.fused import step
from hf_lowbit.formats import Scheme
from hf_lowbit.formats.scheme import TILE_ROWS
from hf_lowbit.formats.weight import PackedWeight
from hf_lowbit.methods import quantize_weight
from hf_lowbit.methods.packing import install_target
from hf_lowbit.nn.devices import prepare_backends
from hf_lowbit.planning.recipe.assignment import assign

FIELDS = [
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
]
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {
    "Llama-3.1-8B": ("llama", (32, 4096, 14336, 32, 8, 128256), {}),
    "Qwen2.5-7B": ("qwen2", (28, 3584, 18944, 28, 4, 152064), {}),
    "Qwen3-30B-A3B": (
        "qwen3_moe",
        (48, 2048, 6144, 32, 4, 151936),
        {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
HEAD_SIZE = 128
DISTINCT_LAYERS = 4
"""Later layers reuse the weights of these, which have long left the cache by then."""
PIECE = np.dtype([("job", "i8"), ("start", "f8"), ("end", "f8")])
MOST_PIECES = 1 << 22


class Costs(NamedTuple):
    """In seconds."""

    signal: float
    """For the threads to hear of a job, and again for the leader to hear that it is done."""
    look: float
    """For each try at a share, which may move its cache line."""


class Token(NamedTuple):
    """In seconds, on one thread."""

    layer_jobs: list[np.ndarray]
    gaps: np.ndarray
    """The serial stretch after each of those jobs. The last includes the one before the first."""
    head_jobs: list[np.ndarray]
    python: float
    """All the rest."""


def replay(pieces: Sequence[float], threads: int, costs: Costs) -> float:
    """How long a job takes as `Team::work` in tasks.cpp shares it out. Thread 0 leads."""
    threads = min(threads, len(pieces))
    firsts = [-(-len(pieces) * owner // threads) for owner in range(threads + 1)]
    shares = [collections.deque(pieces[first:end]) for first, end in itertools.pairwise(firsts)]
    waiting = [(costs.signal * bool(thread), thread, 0) for thread in range(threads)]
    last_end = 0.0
    while waiting:
        now, thread, turn = heapq.heappop(waiting)
        now += costs.look
        if share := shares[(thread + turn) % threads]:
            now += share.pop() if turn else share.popleft()
            last_end = max(last_end, now)
        else:
            turn += 1
        if turn < threads:
            heapq.heappush(waiting, (now, thread, turn))
    return last_end + costs.signal


def made_up(scheme: Scheme) -> PackedWeight:
    """One tile of real codes, repeated."""
    tile = scheme._replace(out_features=TILE_ROWS, experts=0)
    source, packed = quantize_weight(0.01 * torch.randn(tile.shape), tile), PackedWeight.empty(scheme, "cpu")
    columns = None if packed.columns is None else packed.columns.copy_(source.columns)
    return PackedWeight(scheme, on_huge_pages(packed.data).copy_(source.data), columns)


def build(name: str) -> PreTrainedModel:
    family, sizes, experts = SHAPES[name]
    fields = dict(zip(FIELDS, sizes, strict=True), head_dim=HEAD_SIZE, eos_token_id=None, **experts)
    fields["max_position_embeddings"] = 1 << 17
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields), dtype=torch.bfloat16)
    config, weights = LowBitConfig(4, kv_bits=8), {}
    for path, target in assign(model, config, 4, loaded=False).targets.items():
        key = tuple(int(part) % DISTINCT_LAYERS if part.isdigit() else part for part in path.split("."))
        if key not in weights:
            weights[key] = made_up(target.scheme)
        install_target(model, target, weights[key], config.run_options)
    for module in model.modules():
        for key, empty in [*module.named_parameters(recurse=False)]:
            if empty.is_meta:
                values = 0.02 * torch.randn(empty.shape) + ("Norm" in type(module).__name__)
                setattr(module, key, torch.nn.Parameter(values.to(empty.dtype)))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    prepare_backends(model.eval(), config)
    add_acceleration(model, config)
    return model


def split_by_job(pieces: np.ndarray) -> list[np.ndarray]:
    return np.split(pieces["end"] - pieces["start"], np.flatnonzero(np.diff(pieces["job"])) + 1)


def least_times(tokens: Sequence[tuple[np.ndarray, int, float, float]]) -> Token:
    """Of tokens as their pieces, how many are the layers', and the seconds of the layers' call and of the whole."""
    usual = statistics.mode(len(pieces) for pieces, *_ in tokens)
    alike = [token for token in tokens if len(token[0]) == usual]
    times, gaps, rests = [], [], []
    for pieces, count, in_layers, whole in alike:
        starts, ends = pieces["start"][:count], pieces["end"][:count]
        between_jobs = (starts[1:] - ends[:-1])[np.diff(pieces["job"][:count]) > 0]
        times.append(pieces["end"] - pieces["start"])
        gaps.append([*between_jobs, in_layers - (ends[-1] - starts[0])])
        rests.append(whole - in_layers - times[-1][count:].sum())
    pieces["start"], pieces["end"] = 0, np.min(times, 0)
    layer_jobs, head_jobs = split_by_job(pieces[:count]), split_by_job(pieces[count:])
    return Token(layer_jobs, np.min(gaps, 0), head_jobs, min(rests))


def record(model: PreTrainedModel, threads: int, depth: int, repeats: int) -> Token:
    """The least time of each piece over the tokens of a plain, greedy `generate`."""
    cache = DynamicCache(config=model.config)
    states = torch.randn(1, model.config.num_key_value_heads, depth, HEAD_SIZE).bfloat16()
    for index in range(model.config.num_hidden_layers):
        cache.update(states, states, index)
    pieces = np.zeros(MOST_PIECES, PIECE)
    recording = abi.Recording(threads, pieces.ctypes.data, MOST_PIECES)
    tokens, calls, forward, began = [], [], step.forward, 0.0

    def timed_forward(*arguments: Any) -> int:
        recording.count, start = 0, time.perf_counter()
        status = forward(*arguments)
        calls.append((recording.count, time.perf_counter() - start))
        return status

    def end_token(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        nonlocal began
        whole = time.perf_counter() - began
        if len(calls) == 1:  # the first token also proves the layers
            tokens.append((pieces[: recording.count].copy(), *calls[0], whole))
        calls.clear()
        began = time.perf_counter()
        return scores

    generate = functools.partial(model.generate, do_sample=False, logits_processor=[end_token])
    native.check(native.core().lowbit_record(ctypes.byref(recording)))
    try:
        with mock.patch.object(step, "forward", timed_forward):
            prompt = torch.ones(1, depth + 1, dtype=torch.int64)
            generate(prompt, max_new_tokens=repeats + 1, **{compat.CACHE_ARGUMENT: cache})
    finally:
        native.core().lowbit_record(None)
    if len(tokens) < repeats:
        raise RuntimeError("a token's layers did not run in one native call")
    return least_times(tokens[-repeats:])


def report(name: str, token: Token, layers: int, threads: int, costs: Costs, by_job: bool) -> None:
    def elapsed(jobs: Sequence[np.ndarray], costs: Costs) -> list[float]:
        return [replay(job.tolist(), threads, costs) for job in jobs]

    serial = token.gaps.sum()
    works, spans = [job.sum() for job in token.layer_jobs], elapsed(token.layer_jobs, costs)
    unhindered, in_layers = sum(elapsed(token.layer_jobs, Costs(0, 0))), sum(spans) + serial
    work, head_work = sum(works) + serial, sum(job.sum() for job in token.head_jobs)
    head = sum(elapsed(token.head_jobs, costs))
    whole = in_layers + head + token.python
    shares = {
        "use": work / threads,
        "serial": serial * (1 - 1 / threads),
        "uneven": unhindered - sum(works) / threads,
        "barriers": sum(spans) - unhindered,
    }
    print(
        f"{name}, {threads} threads: layers {in_layers * 1e3:.2f} ms ("
        + ", ".join(f"{label} {seconds / in_layers:.0%}" for label, seconds in shares.items())
        + f"); head {head * 1e3:.2f} ms; Python {token.python * 1e3:.2f} ms; "
        f"use in a whole token {(work + head_work + token.python) / threads / whole:.0%}",
        flush=True,
    )
    if by_job:
        count = len(works) // layers
        for index in range(count):
            own, span, gap = (np.median(seconds[index::count]) * 1e6 for seconds in (works, spans, token.gaps))
            pieces = len(token.layer_jobs[index])
            print(f"  {pieces:5} pieces, {own:7.1f} us of work in {span:6.1f} us, then {gap:5.1f} us serial")


def simulate(
    models: Sequence[str] = tuple(SHAPES),
    *,
    threads: Sequence[int] = (8, 16, 32, 64),
    depth: int = 4096,
    repeats: int = 9,
    signal_us: float = 1.0,
    look_us: float = 0.1,
    by_job: bool = False,
) -> None:
    """Times each piece of a real token on one thread, and replays the pieces on simulated threads.

    Weights are made up, in 4 bits at the models' shapes. Use is the time on one thread over that of all threads.
    `--by-job` lists a layer's jobs.
    """
    if unknown := set(models) - SHAPES.keys():
        raise SystemExit(f"no shapes for {', '.join(sorted(unknown))}; choose from {', '.join(SHAPES)}")
    torch.set_num_threads(1)
    print(f"SIMULATION, without shared bandwidth: {native.active_instruction_set()} kernels, depth {depth}")
    costs = Costs(signal_us * 1e-6, look_us * 1e-6)
    for name in models:
        model = build(name)
        for count in threads:
            report(name, record(model, count, depth, repeats), model.config.num_hidden_layers, count, costs, by_job)


if __name__ == "__main__":
    common.main(__doc__, simulate)
