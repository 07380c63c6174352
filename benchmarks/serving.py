"""`hf-lowbit serve` as its clients see it. They stream, and run on the same machine."""

import contextlib
import dataclasses
import functools
import http.client
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import common
import psutil
import torch

import hf_lowbit
from hf_lowbit.text.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOPICS = ("the sea", "bread", "a railway", "the moon", "chess", "volcanoes", "a library", "bees")
WORDS = ("the", "river", "town", "people", "old", "new", "made", "found", "went", "after", "small", "house", "road")
SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
"""A GGUF file may lack the template's default one."""
ESSAY = {"type": "object", "properties": {"title": {"type": "string"}, "essay": {"type": "string", "minLength": 2000}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "essay", "schema": ESSAY | {"required": ["title", "essay"]}}}


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def questions() -> Iterator[list[dict[str, str]]]:
    """The same for each contender, and none twice, so that only the system prompt can come from a cache."""
    for number, topic in enumerate(itertools.cycle(TOPICS)):
        yield [SYSTEM, user(f"Task {number}. Write a long essay about {topic}.")]


def filler(tokens: int) -> str:
    """New each time, so that no cache has it. Each word is one token."""
    return " ".join(random.choices(WORDS, k=tokens))


@dataclasses.dataclass
class Answer:
    start: float
    times: list[float] = dataclasses.field(default_factory=list)
    """When each piece of text came."""
    text: str = ""
    tokens: int = 0


@dataclasses.dataclass
class Server:
    port: int
    process: subprocess.Popen[bytes]

    def events(self, route: str, **fields: Any) -> Iterator[dict[str, Any]]:
        body = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0} | fields
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", route, json.dumps(body), {"content-type": "application/json"})
            with connection.getresponse() as reply:
                if reply.status != 200:
                    raise ValueError(reply.read().decode())
                yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))

    def chat(
        self, messages: list[Any], most: int, until: Callable[[Answer], bool] | None = None, **more: Any
    ) -> Answer:
        answer = Answer(time.perf_counter())
        for event in self.events("/v1/chat/completions", messages=messages, max_tokens=most, **more):
            if text := "".join(choice["delta"].get("content") or "" for choice in event["choices"]):
                answer.times.append(time.perf_counter())
                answer.text += text
            answer.tokens = (event.get("usage") or {}).get("completion_tokens", 0)
            if until and until(answer):
                break
        return answer

    def get(self, route: str) -> str | None:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as one,
        ):
            one.request("GET", route)
            return reply.read().decode() if (reply := one.getresponse()).status == 200 else None
        return None


@contextlib.contextmanager
def started(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
        try:
            server = Server(port, process)
            while server.get("/health") is None:
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.2)
            yield server
        finally:
            process.kill()


def ours(model: str, *flags: object) -> contextlib.AbstractContextManager[Server]:
    return started(sys.executable, "-m", "hf_lowbit", "serve", model, *flags)


def rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def clients(server: Server, asked: Iterator[list[Any]], count: int, new_tokens: int) -> int:
    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(lambda turns: server.chat(turns, new_tokens).tokens, itertools.islice(asked, count)))


def decoding_rate(server: Server, new_tokens: int, **fields: Any) -> float:
    """From the first token on, so it leaves out the schema's compiling."""
    answer = server.chat([user("Write a long essay about bees, as JSON with a title.")], new_tokens, **fields)
    return (answer.tokens - 1) / (answer.times[-1] - answer.times[0])


def second_turn(server: Server, tokens: int) -> float:
    turns = [user(f"{filler(tokens)}\nWhat is this text about?")]
    first = server.chat(turns, 8)
    second = server.chat([*turns, {"role": "assistant", "content": first.text}, user("Say more.")], 8)
    return (second.times[0] - second.start) / (first.times[0] - first.start)


def longest_pause(server: Server, tokens: int, end_token: int) -> float:
    is_streaming, is_read = threading.Event(), threading.Event()

    def until(answer: Answer) -> bool:
        if answer.times:
            is_streaming.set()
        return is_read.is_set()

    with ThreadPoolExecutor(1) as pool:
        stream = pool.submit(server.chat, next(questions()), 4000, until, logit_bias={str(end_token): -100})
        stream.add_done_callback(lambda _: is_streaming.set())
        is_streaming.wait()
        try:
            reading = server.chat([user(f"{filler(tokens)}\nWhat is this text about?")], 4)
        finally:
            is_read.set()
    start, end = reading.start, reading.times[0]
    moments = [start, *(moment for moment in stream.result().times if start < moment < end), end]
    return max(later - earlier for earlier, later in itertools.pairwise(moments)) / (end - start)


def show(name: str, values: Sequence[float]) -> None:
    print(f"{name:<62}{statistics.median(values):8.2f} ({min(values):.2f} to {max(values):.2f})", flush=True)


def speed(
    model: str = MODEL,
    *,
    llama_server: str | None = None,
    gguf: str | None = None,
    new_tokens: int = 96,
    rounds: int = 3,
    history: int = 1500,
    long_prompt: int = 3000,
) -> None:
    """Tokens a second, beside `speculate` and llama.cpp's server; a second turn's wait; a stream's longest pause.

    A rate is new tokens over a request's whole time. Contenders take turns. Each figure is a median, with its range.
    """
    if bool(llama_server) != bool(gguf):
        raise SystemExit("--llama-server and --gguf go together")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(ours(model))
        loaded, tokenizer = hf_lowbit.load(model), hf_lowbit.load_tokenizer(model)
        asked = questions()

        def in_process() -> int:
            ids = tokenizer.apply_chat_template(next(asked), add_generation_prompt=True, return_tensors="pt")
            tokens = loaded.generate(
                **ids, max_new_tokens=new_tokens, do_sample=False, custom_generate=hf_lowbit.speculate
            )
            return tokens.shape[1] - ids["input_ids"].shape[1]

        servers = {"ours": server}
        if llama_server:
            flags = ["-m", gguf, "-t", torch.get_num_threads(), "-np", len(TOPICS), "-c", 512 * len(TOPICS)]
            servers["llama.cpp"] = stack.enter_context(started(llama_server, *flags))
        contenders = {"speculate": functools.partial(rate, in_process)}
        for count, (name, one) in itertools.product((1, len(TOPICS)), servers.items()):
            work = functools.partial(clients, one, questions(), count, new_tokens)
            contenders[f"{name}, {count} at once"] = functools.partial(rate, work)
        contenders["free decoding"] = functools.partial(decoding_rate, server, new_tokens)
        contenders["under a schema"] = functools.partial(decoding_rate, server, new_tokens, response_format=SCHEMA)
        rates = common.in_turns(contenders, rounds, warmup=1, settle=True)
        for name, values in rates.items():
            show(f"tokens a second: {name}", values)
        pairs = [(f"ours, {count} at once", f"llama.cpp, {count} at once") for count in (1, len(TOPICS))]
        for above, below in [("ours, 1 at once", "speculate"), *pairs, ("under a schema", "free decoding")]:
            if below in rates:
                show(f"{above} over {below}", common.ratios(rates[above], rates[below]))
        waits = [second_turn(server, history) for _ in range(rounds)]
        show(f"first token of a second turn on {history} tokens, over the first's", waits)
        pauses = [longest_pause(server, long_prompt, tokenizer.eos_token_id) for _ in range(rounds)]
        show(f"longest pause over the reading of {long_prompt} tokens", pauses)


def memory(model: str = MODEL, *, requests: int = 2000, cache_size: str = "64MiB") -> None:
    """The server's resident memory over mixed requests from eight clients. A fifth are abandoned."""
    kinds: list[dict[str, Any]] = [
        {},
        {"temperature": 1, "n": 2, "stop": ["."]},
        {"logprobs": True, "top_logprobs": 5},
        {"response_format": SCHEMA},
    ]

    def ask(number: int) -> None:
        turns = [user(filler(random.randrange(8, 128)))]
        if number % 5 == 0:
            server.chat(turns, 256, lambda answer: bool(answer.times))
        else:
            server.chat(turns, 8, **kinds[number % len(kinds)])

    with ours(model, "--cache-size", cache_size) as server, ThreadPoolExecutor(len(TOPICS)) as pool:
        for start, end in itertools.pairwise(requests * tenth // 10 for tenth in range(11)):
            list(pool.map(ask, range(start, end)))
            metrics = dict(line.rsplit(" ", 1) for line in (server.get("/metrics") or "").splitlines())
            resident = format_size(psutil.Process(server.process.pid).memory_info().rss)
            cache = format_size(float(metrics["hf_lowbit_prefix_cache_bytes"]))
            print(f"after {end:>5} requests: {resident} resident, {cache} in the prefix cache", flush=True)


if __name__ == "__main__":
    common.main(__doc__, speed, memory)
