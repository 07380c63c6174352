"""`hf-lowbit serve` beside plain `generate`: python benchmarks/serving.py [MODEL] [--rounds N]

Speed is new tokens over the whole time of a request, prompt included. Clients stream, and run on the same machine.
"""

import argparse
import concurrent.futures
import http.client
import json
import re
import statistics
import subprocess
import sys
import threading
import time

from transformers import AutoTokenizer

from hf_lowbit import LowBitConfig
from hf_lowbit.hf.pretrained import load_model
from hf_lowbit_cli.bench.generation import prompt_tokens

PROMPTS = [
    "Write a long story about a lighthouse.",
    "Explain in detail how a bill becomes a law, from its first draft to its signing.",
    "Describe the water cycle at length.",
    "Write a long letter to a friend who has just moved abroad, with advice on settling in.",
    "Give a full recipe for bread.",
    "Write an essay on the history of the bicycle and on how it changed life in cities and in the country.",
    "Explain step by step how to plan a garden.",
    "Tell a long tale of a fox and a crow.",
]


def streamed_tokens(port: int, prompt: str, new_tokens: int) -> int:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": new_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    events = [json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data: {")]
    return next(event["usage"]["completion_tokens"] for event in events if event.get("usage"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--new-tokens", type=int, default=128)
    args = parser.parse_args()
    command = [sys.executable, "-m", "hf_lowbit", "serve", args.model, "--port", "0"]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    try:
        model = load_model(args.model, LowBitConfig())
        tokens = prompt_tokens(AutoTokenizer.from_pretrained(args.model), PROMPTS[0]).to(model.device)
        port = next(int(found[1]) for line in server.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))
        threading.Thread(target=server.stderr.read, daemon=True).start()

        def generate() -> int:
            return model.generate(tokens, max_new_tokens=args.new_tokens, do_sample=False).shape[1] - tokens.shape[1]

        def clients(count: int) -> int:
            with concurrent.futures.ThreadPoolExecutor(count) as pool:
                return sum(pool.map(lambda prompt: streamed_tokens(port, prompt, args.new_tokens), PROMPTS[:count]))

        contenders = {"generate": generate, "one client": lambda: clients(1), "eight clients": lambda: clients(8)}
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(args.rounds + 1):
            for name, contender in contenders.items():
                start = time.perf_counter()
                rates[name].append(contender() / (time.perf_counter() - start))
    finally:
        server.kill()
    rates = {name: measured[1:] for name, measured in rates.items()}  # the first round warms up
    for name, measured in rates.items():
        print(f"{name:<14}{statistics.median(measured):7.1f} tokens a second")
    for above, below in (("one client", "generate"), ("eight clients", "one client")):
        ratios = [a / b for a, b in zip(rates[above], rates[below], strict=True)]
        print(f"{above} over {below}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
