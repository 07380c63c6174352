"""What the benchmarks share: their command line, measuring in turns, new processes, and llama.cpp."""

import argparse
import inspect
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin

import torch

from hf_lowbit_cli.bench.speed import SETTLE_SECONDS

T = TypeVar("T")


def _add_argument(parser: argparse.ArgumentParser, parameter: inspect.Parameter) -> None:
    kind, extra = parameter.annotation, {}
    if get_origin(kind) is Annotated:
        kind, extra = get_args(kind)
    if isinstance(kind, UnionType):  # with None
        kind = get_args(kind)[0]
    required, is_flag = parameter.default is parameter.empty, parameter.kind is parameter.KEYWORD_ONLY
    if kind is bool:
        options = {"action": argparse.BooleanOptionalAction if parameter.default else "store_true"}
    elif get_origin(kind) is Sequence:
        options = {"type": get_args(kind)[0], "nargs": "+" if required or is_flag else "*"}
    else:
        options = {"type": kind, "nargs": None if required or is_flag else "?"}
    if not required:
        default = parameter.default
        options |= {"default": [*default] if isinstance(default, tuple) else default, "help": "(default: %(default)s)"}
    elif is_flag:
        options["required"] = True
    parser.add_argument(f"--{parameter.name.replace('_', '-')}" if is_flag else parameter.name, **options | extra)


def main(description: str, *commands: Callable[..., None]) -> None:
    """Runs the function named first. Its docstring is its help, and its keyword-only parameters are its flags.

    `Annotated[TYPE, {...}]` gives a parameter further options of `add_argument`.
    """
    parser = argparse.ArgumentParser(description=description)
    subparsers = parser.add_subparsers(required=True, metavar="BENCHMARK")
    for command in commands:
        text, name = inspect.getdoc(command), command.__name__.replace("_", "-")
        own = subparsers.add_parser(
            name, help=text.splitlines()[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        own.set_defaults(command=command)
        for parameter in inspect.signature(command).parameters.values():
            _add_argument(own, parameter)
    # A parser with subcommands cannot take flags between positional arguments.
    own = subparsers.choices.get("".join(sys.argv[1:2]))
    arguments = vars(own.parse_intermixed_args(sys.argv[2:]) if own else parser.parse_args())
    with torch.no_grad():
        arguments.pop("command")(**arguments)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_turns(
    contenders: Mapping[str, Callable[[], T]], rounds: int, *, warmup: int = 0, settle: bool = False
) -> dict[str, list[T]]:
    """What each contender returns in each round. They take turns, so that a busy neighbour slows all alike.

    Set `settle` among runtimes with thread pools of their own, so that one's stops spinning before the next starts.
    """
    results: dict[str, list[T]] = {name: [] for name in contenders}
    for _ in range(warmup + rounds):
        for name, measure in contenders.items():
            time.sleep(SETTLE_SECONDS * settle)
            results[name].append(measure())
    return {name: own[warmup:] for name, own in results.items()}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def median_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Round by round, which cancels more noise than a ratio of medians."""
    return statistics.median(ratios(above, below))


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """For memory and loading time, which whatever ran before would change."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *arguments).result()


def llama_cpp(path: str, context_length: int, **options: Any) -> Any:
    """A GGUF file in llama.cpp, on as many threads as torch has."""
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    return Llama(path, n_ctx=context_length, n_threads=threads, n_threads_batch=threads, verbose=False, **options)
