"""The speed of generation: prefill, decode and speculative decoding.

A benchmark is a function named in the last line. It makes a `Rate` for each contender and gives them to
`common.in_turns`.
"""

import copy
import functools
import itertools
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import common
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils import logging

from hf_lowbit import LowBitConfig, quantize, speculate, summary
from hf_lowbit.compat import CACHE_ARGUMENT
from hf_lowbit.engine.engine import Engine
from hf_lowbit.engine.request import Request
from hf_lowbit.text.sizes import format_size
from hf_lowbit.text.tables import table
from hf_lowbit_cli.bench.memory import PeakMemory
from hf_lowbit_cli.bench.runtimes import LlamaCppRuntime, TransformersRuntime
from hf_lowbit_cli.bench.speed import compare_speed, random_prompt
from hf_lowbit_cli.generation.timing import prompt_tokens, timed_generate

GREEDY: dict[str, Any] = {"eos_token_id": [], "pad_token_id": 0, "do_sample": False}
"""With no end token, every run is as long as asked."""
Rate = Callable[[], float]
"""Does the work once, and returns its speed."""


def packed(name: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(name, quantization_config=LowBitConfig())


def decode_rate(model: Any, prompt: torch.Tensor, new_tokens: int, **options: Any) -> float:
    return timed_generate(model, prompt, max_new_tokens=new_tokens, **options)[1].decode_rate


# Beside the peers


def ik_llama_cpp_rates(program: str, path: str, flash_attention: bool, length: int, new_tokens: int) -> list[float]:
    """Its `llama-bench` decodes from an empty context and picks no tokens, both of which favour it."""
    flags = {"-t": torch.get_num_threads(), "-p": length, "-n": new_tokens, "-fa": int(flash_attention), "-r": 1}
    command = [program, "-m", path, "-rtr", "1", "-o", "json", *map(str, itertools.chain(*flags.items()))]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [float(rate) for rate in re.findall(r'"avg_ts": ([\d.]+)', printed)]


def runtime_rates(runtime: Any, prompt: list[int], new_tokens: int) -> Callable[[], list[float]]:
    runtime.import_code()
    runtime.load(len(prompt) + new_tokens)
    runtime.generate(prompt, 2)
    return lambda: [(timing := runtime.generate(prompt, new_tokens)).prefill_rate, timing.decode_rate]


def peers(
    model: str,
    gguf: Sequence[str],
    *,
    ik_llama_bench: str | None = None,
    prompt_tokens: int = 256,
    new_tokens: int = 48,
    rounds: int = 5,
) -> None:
    """Prefill and decode through plain `generate`, beside llama.cpp and ik_llama.cpp.

    Each peer runs every file with and without flash attention, and its best counts, for prefill and decode apart.
    """
    prompt = random_prompt(model, prompt_tokens)
    runs = {"hf_lowbit:": runtime_rates(TransformersRuntime("", model, LowBitConfig(), {}), prompt, new_tokens)}
    for path, flash in itertools.product(gguf, (False, True)):
        setting = f"{Path(path).stem}{', flash attention' * flash}"
        runs[f"llama.cpp: {setting}"] = runtime_rates(LlamaCppRuntime("", path, flash), prompt, new_tokens)
        if ik_llama_bench:
            arguments = ik_llama_bench, path, flash, prompt_tokens, new_tokens
            runs[f"ik_llama.cpp: {setting}"] = functools.partial(ik_llama_cpp_rates, *arguments)
    rounds_of = common.in_turns(runs, rounds, settle=True)
    rows = [["", "", "tokens a second", "ours over it"]]
    for column, phase in enumerate(("prefill", "decode")):
        rates = {label: [both[column] for both in own] for label, own in rounds_of.items()}
        for peer in dict.fromkeys(label.split(":")[0] for label in rates):
            best = max(
                (label for label in rates if label.startswith(peer)), key=lambda one: statistics.median(rates[one])
            )
            ratio = common.median_ratio(rates["hf_lowbit:"], rates[best])
            rows.append([phase, best.rstrip(":"), f"{statistics.median(rates[best]):.1f}", f"{ratio:.2f}x"])
    print(table(rows, figures_from=2))


# Long contexts


def our_decode_at_depth(model: PreTrainedModel, prompt: list[int], new_tokens: int) -> Rate:
    ids = torch.tensor([prompt])
    cache = model.generate(ids[:, :-1], max_new_tokens=1, return_dict_in_generate=True, **GREEDY)[CACHE_ARGUMENT]

    def rate() -> float:
        measured = decode_rate(model, ids, new_tokens, **GREEDY, **{CACHE_ARGUMENT: cache})
        cache.crop(-new_tokens)
        return measured

    return rate


def llama_cpp_decode_at_depth(path: str, flash_attention: bool, prompt: list[int], new_tokens: int) -> Rate:
    peer = LlamaCppRuntime(path, path, flash_attention)
    peer.import_code()
    peer.load(len(prompt) + new_tokens)
    peer.generate(prompt[:-1], 1)
    return lambda: peer.generate(prompt, new_tokens, kept=len(prompt) - 1).decode_rate


def depth(model: str, gguf: Sequence[str], *, depth: int = 3072, new_tokens: int = 24, rounds: int = 5) -> None:
    """Decode on top of a long context, beside llama.cpp with and without flash attention.

    Each reads the text once, and goes back to its end for every round.
    """
    prompt = random_prompt(model, depth)
    contenders = {"hf_lowbit": our_decode_at_depth(packed(model), prompt, new_tokens)}
    for path, flash in itertools.product(gguf, (False, True)):
        label = f"llama.cpp {Path(path).stem}{', flash attention' * flash}"
        contenders[label] = llama_cpp_decode_at_depth(path, flash, prompt, new_tokens)
    rates = common.in_turns(contenders, rounds, settle=True)
    rows = [
        [label, f"{statistics.median(own):.1f}", f"{common.median_ratio(rates['hf_lowbit'], own):.2f}x"]
        for label, own in rates.items()
    ]
    print(table([["", "tokens a second", "ours over it"], *rows], figures_from=1))


def load_and_generate(name: str, length: int, new_tokens: int, rounds: int) -> str:
    """Runs in a new process. Memory is sampled in a round of its own, since the sampler would slow the others."""
    logging.disable_progress_bar()
    ours, prompt = TransformersRuntime("hf_lowbit", name, LowBitConfig(), {}), random_prompt(name, length)
    ours.import_code()
    with PeakMemory() as memory:
        loading = common.seconds(lambda: ours.load(length + new_tokens))
        ours.generate(prompt, new_tokens)
    timings = [ours.generate(prompt, new_tokens) for _ in range(rounds)]
    prefill = statistics.median(length / timing.prefill_rate for timing in timings)
    decode = statistics.median(timing.decode_rate for timing in timings)
    return (
        f"{name}, {length} tokens: load {loading:.1f} s, first token {prefill:.2f} s, {decode:.1f} tokens a second, "
        f"peak {format_size(memory.bytes)}"
    )


def scaling(
    models: Sequence[str], *, prompt_tokens: Sequence[int] = (256, 2560), new_tokens: int = 64, rounds: int = 3
) -> None:
    """Time and peak anonymous memory of loading and generating, by model and prompt length."""
    for name, length in itertools.product(models, prompt_tokens):
        print(common.in_new_process(load_and_generate, name, length, new_tokens, rounds), flush=True)


# Speculative decoding

PROOFREADING = """Correct the spelling in this text, and answer with the corrected text alone.

The harbour at the north end of the island was built long before the road, and for many years it was the only way to \
recieve goods from the mainland. Boats came twice a week when the wether allowed it, carrying flour, coal, letters and \
now and then a visitor. The keeper of the light wrote down each arrival in a book that is still kept in the village \
hall, and anyone who is curious may read it there. It shows that the winter of the great storm brought no boat for \
nine weeks, and that nobody on the island thought this worth a complaint."""
CODE = """Rename the variable `total` to `amount` in this code, add type hints, and answer with the code alone.

def invoice(items, tax_rate, discount):
    total = 0
    for item in items:
        if item["quantity"] < 0:
            raise ValueError("a quantity cannot be negative")
        total += item["price"] * item["quantity"]
    if discount is not None:
        total -= min(discount, total)
    tax = round(total * tax_rate, 2)
    return {"net": total, "tax": tax, "gross": total + tax}"""
TASKS = {"proofreading": PROOFREADING, "editing code": CODE, "a story": "Write a story about a clockmaker's cat."}


def llama_cpp_decode_rate(peer: Any, prompt: torch.Tensor, new_tokens: int) -> float:
    """It keeps the prompt from the round before, which saves time and is not part of the rate."""
    stream = itertools.islice(peer.generate(prompt[0].tolist(), temp=0.0), new_tokens)
    times = [time.perf_counter() for _ in itertools.takewhile(peer.token_eos().__ne__, stream)]
    return (len(times) - 1) / (times[-1] - times[0])


def speculative(
    model: str,
    gguf: str,
    *,
    flash_attention: bool = False,
    lookup_tokens: int = 8,
    new_tokens: int = 96,
    rounds: int = 3,
) -> None:
    """Decode with and without speculative decoding, beside llama.cpp with and without its prompt lookup.

    Give llama.cpp the file and the attention that it decodes fastest with. --lookup-tokens is the length of its drafts.
    """
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    tokenizer, ours = (
        AutoTokenizer.from_pretrained(model),
        functools.partial(decode_rate, packed(model), do_sample=False),
    )
    peer = functools.partial(common.llama_cpp, gguf, 512, flash_attn=flash_attention)
    lookup = LlamaPromptLookupDecoding(num_pred_tokens=lookup_tokens)
    runtimes = {
        "llama.cpp": functools.partial(llama_cpp_decode_rate, peer()),
        "llama.cpp, speculative": functools.partial(llama_cpp_decode_rate, peer(draft_model=lookup)),
        "hf_lowbit": ours,
        "hf_lowbit, speculative": functools.partial(ours, custom_generate=speculate),
    }
    rows = [["", *runtimes]]
    for task, text in TASKS.items():
        prompt = prompt_tokens(tokenizer, text)
        rates = common.in_turns(
            {name: functools.partial(run, prompt, new_tokens) for name, run in runtimes.items()}, rounds, settle=True
        )
        over = {name: common.median_ratio(own, rates["llama.cpp"]) for name, own in rates.items()}
        rows.append([task, *(f"{statistics.median(rates[name]):.1f} ({over[name]:.2f}x)" for name in rates)])
    print(table(rows, figures_from=1))


# Ordinary calls. Each row gives the rate of a call and that of the plain one.

BATCH_TOKENS = 96


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(100, 10_000, shape, generator=torch.Generator().manual_seed(0))


def decoding(model: Any, **options: Any) -> Rate:
    return lambda: decode_rate(model, tokens(1, 16), 24, **GREEDY | options)


def calls_a_second(call: Callable[[], object]) -> float:
    return 1 / common.seconds(call)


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


def ragged_rows(model: PreTrainedModel) -> tuple[Rate, Rate]:
    """Eight prompts of 18 to 46 tokens through the engine, over eight of 32 in `generate`."""

    def run() -> None:
        engine = Engine(model, cache_bytes=0, drafts=False)
        for index, prompt in enumerate(tokens(8, 46).tolist()):
            engine.add(Request(prompt[: 18 + 4 * index], 32))
        while not engine.is_idle:
            engine.step()

    equal_rows = functools.partial(model.generate, tokens(8, 32), max_new_tokens=32, **GREEDY)
    return lambda: calls_a_second(run), lambda: calls_a_second(equal_rows)


CALLS = (second_turn, padded, lora, static, after_hidden_states, sampling, sampling_by_speculate, in_a_thread)
ROWS = {row.__name__: row for row in (*CALLS, ragged_rows, generate_batch)}


def calls(model: str, *, rows: Annotated[Sequence[str], {"choices": ROWS}] = (*ROWS,), rounds: int = 3) -> None:
    """The speed of ordinary calls (padding, LoRA, sampling, a static cache...) over that of the plain one."""
    loaded = packed(model)
    print(f"plain decode: {max(decoding(loaded)() for _ in range(2)):.1f} tokens a second")
    for name in rows:
        call, plain = ROWS[name](loaded)
        rates = common.in_turns({"call": call, "plain": plain}, rounds)
        print(f"{name}: {common.median_ratio(rates['call'], rates['plain']):.2f}", flush=True)


# Model families

LAYERS, VOCABULARY, PROMPT, NEW_TOKENS = 4, 256, 128, 24
FIELDS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
SLIDING = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 512}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
# Those of a family's model of about 0.5B to 1B; where it has none so small, Qwen3-0.6B's.
SHAPES = {
    "qwen3": ((1024, 3072, 16, 8, 128), {}),
    "llama": ((2048, 8192, 32, 8, 64), {"num_hidden_layers": 2}),
    "mistral": ((1024, 3072, 16, 8, 128), {}),
    "qwen2": ((896, 4864, 14, 2, 64), {}),
    "phi3": ((1024, 3072, 16, 8, 128), {}),
    "smollm3": ((1024, 3072, 16, 8, 128), {}),
    "granite": ((1024, 3072, 16, 8, 128), {}),
    "olmo2": ((2048, 8192, 16, 16, 128), {"num_hidden_layers": 2}),
    "gemma2": ((1024, 3072, 8, 4, 256), SLIDING),
    "gemma3_text": ((1152, 6912, 4, 1, 256), SLIDING),
    "gemma4_text": ((1536, 6144, 8, 1, 256), SLIDING | {"vocab_size_per_layer_input": VOCABULARY}),
    "gpt2": ((1280, 5120, 20, 20, 64), {}),
    "mixtral": ((1024, 1536, 16, 8, 128), EXPERTS),
    "qwen3_moe": (
        (1024, 3072, 16, 8, 128),
        {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 384},
    ),
    "granitemoe": ((1024, 512, 16, 8, 64), {"num_local_experts": 32, "num_experts_per_tok": 8}),
    "gpt_oss": ((1024, 1024, 16, 2, 64), SLIDING | {"num_local_experts": 12, "num_experts_per_tok": 4}),
    "lfm2": ((1536, 10240, 24, 8, 64), {"layer_types": ["conv", "conv", "full_attention", "conv"]}),
    "qwen3_5_text": ((1024, 3584, 8, 2, 256), {"linear_num_value_heads": 16}),
}


def build_family(family: str) -> tuple[PreTrainedModel, float]:
    """The packed model, and the weights that a token is multiplied by."""
    shape, fields = SHAPES[family]
    fields = dict(zip(FIELDS, shape, strict=True), num_hidden_layers=LAYERS) | fields
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **fields, **tokens), dtype=torch.float32)
    used = fields.get("num_experts_per_tok", 0)
    matrices = {
        name: p for name, p in model.named_parameters() if p.ndim > 1 and any(map(str.isdigit, name.split(".")))
    }
    weights = sum(p.numel() * (used / len(p) if ".experts." in name else 1) for name, p in matrices.items())
    return quantize(model.eval(), LowBitConfig()), weights


def families(families: Annotated[Sequence[str], {"help": ", ".join(SHAPES)}] = (*SHAPES,), *, rounds: int = 5) -> None:
    """Weights a second for each fused family, over Qwen3's: random weights at a small model's layer shapes.

    Only the layers' weights count, and of a mixture only the experts that a token uses.
    """
    prompt = torch.randint(2, VOCABULARY, (1, PROMPT))

    def rates(model: PreTrainedModel, weights: float) -> tuple[float, float]:
        timing = timed_generate(model, prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[1]
        return timing.decode_rate * weights, timing.prefill_rate * weights

    baseline = functools.partial(rates, *build_family("qwen3"))
    for family in families:
        model, weights = build_family(family)
        turns = common.in_turns(
            {"family": functools.partial(rates, model, weights), "qwen3": baseline}, rounds, warmup=1
        )
        ratios = [*map(common.median_ratio, zip(*turns["family"], strict=True), zip(*turns["qwen3"], strict=True))]
        blocks = summary(model).blocks
        fused = f"{sum(block.fused for block in blocks)} of {len(blocks)} blocks fused"
        print(f"{family}: decode {ratios[0]:.2f}, prefill {ratios[1]:.2f}, {fused}", flush=True)


# GGUF files


def gguf(
    files: Sequence[str],
    *,
    compute_dtype: str = "auto",
    prompt_tokens: int = 256,
    new_tokens: int = 24,
    rounds: int = 3,
) -> None:
    """A GGUF file opened with `hf_lowbit.load`, beside llama.cpp on the same file."""
    for path in files:
        contenders = [
            TransformersRuntime("hf_lowbit", path, LowBitConfig(compute_dtype=compute_dtype), {"at_own_width": True}),
            LlamaCppRuntime("llama.cpp", path),
            LlamaCppRuntime("llama.cpp, flash attention", path, True),
        ]
        report = compare_speed(
            contenders, random_prompt(path, prompt_tokens), new_tokens, rounds, torch.get_num_threads()
        )
        print(f"{path}\n{report}", flush=True)


if __name__ == "__main__":
    common.main(__doc__, peers, depth, scaling, speculative, calls, families, gguf)
