"""The speed of ordinary calls over that of the plain one, taken in turns.

python benchmarks/calls.py HuggingFaceTB/SmolLM2-360M-Instruct [--rows lora static ...]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GenerationConfig, PreTrainedModel

from hf_lowbit import LowBitConfig, speculate
from hf_lowbit.compat import CACHE_ARGUMENT
from hf_lowbit_cli.bench.generation import timed_generate

GREEDY: dict[str, Any] = {"eos_token_id": [], "pad_token_id": 0, "do_sample": False}
BATCH_TOKENS = 96
Rate = Callable[[], float]


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(100, 10_000, shape, generator=torch.Generator().manual_seed(0))


def decoding(model: Any, **options: Any) -> Rate:
    return lambda: timed_generate(model, tokens(1, 16), max_new_tokens=24, **GREEDY | options)[1].decode_rate


def calls_a_second(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1 / (time.perf_counter() - start)


def whole_call(model: PreTrainedModel, **options: Any) -> Rate:
    return lambda: calls_a_second(lambda: model.generate(tokens(1, 16), max_new_tokens=32, **GREEDY | options))


def prefill(model: PreTrainedModel, prompts: torch.Tensor, **options: Any) -> Rate:
    return lambda: calls_a_second(lambda: model.generate(prompts, max_new_tokens=1, **GREEDY, **options))


def second_turn(model: PreTrainedModel) -> tuple[Rate, Rate]:
    """512 tokens on a cache of 256."""
    cache = DynamicCache()
    prefill(model, tokens(1, 256), **{CACHE_ARGUMENT: cache})()
    return lambda: prefill(model, tokens(1, 768), **{CACHE_ARGUMENT: copy.deepcopy(cache)})(), prefill(
        model, tokens(1, 512)
    )


def padded(model: PreTrainedModel) -> tuple[Rate, Rate]:
    mask = torch.ones(2, 192, dtype=torch.long)
    mask[0, :8] = 0
    return prefill(model, tokens(2, 192), attention_mask=mask), prefill(model, tokens(2, 192))


def lora(model: PreTrainedModel) -> tuple[Rate, Rate]:
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return decoding(peft.get_peft_model(copy.deepcopy(model), config).eval()), decoding(model)


def static(model: PreTrainedModel) -> tuple[Rate, Rate]:
    return decoding(model, cache_implementation="static"), decoding(model)


def after_hidden_states(model: PreTrainedModel) -> tuple[Rate, Rate]:
    with torch.no_grad():
        (hooked := copy.deepcopy(model))(tokens(1, 4), output_hidden_states=True)
    return decoding(hooked), decoding(model)


def sampling(model: PreTrainedModel) -> tuple[Rate, Rate]:
    return decoding(model, do_sample=True, top_p=0.9, repetition_penalty=1.1), decoding(model)


def sampling_by_speculate(model: PreTrainedModel) -> tuple[Rate, Rate]:
    """With every step's cost counted, since `speculate` may give a streamer several tokens at once."""
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1, "custom_generate": speculate}
    return whole_call(model, **options), whole_call(model)


def in_a_thread(model: PreTrainedModel) -> tuple[Rate, Rate]:
    """As with a `TextIteratorStreamer`."""

    def rate() -> float:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(decoding(model)).result()

    return rate, decoding(model)


def generate_batch(model: PreTrainedModel) -> tuple[Rate, Rate]:
    """Eight prompts of 9 to 16 tokens, over `generate` on the same with padding."""
    prompts, mask = tokens(8, 16), torch.ones(8, 16, dtype=torch.long).triu()
    lists = [prompt[index:].tolist() for index, prompt in enumerate(prompts)]
    config = GenerationConfig(max_new_tokens=BATCH_TOKENS, eos_token_id=-1, do_sample=False)
    return (
        lambda: calls_a_second(lambda: model.generate_batch(lists, config, progress_bar=False)),
        lambda: calls_a_second(
            lambda: model.generate(prompts, attention_mask=mask, max_new_tokens=BATCH_TOKENS, **GREEDY)
        ),
    )


CALLS = (second_turn, padded, lora, static, after_hidden_states, sampling, sampling_by_speculate, in_a_thread)
ROWS = {row.__name__: row for row in (*CALLS, generate_batch)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=LowBitConfig())
    print(f"plain decoding: {max(decoding(model)() for _ in range(2)):.1f} tokens a second")
    for name in args.rows:
        call, plain = ROWS[name](model)
        print(f"{name}: {statistics.median(call() / plain() for _ in range(args.rounds)):.2f}", flush=True)


if __name__ == "__main__":
    main()
