import io
import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from unittest import mock

from loopback_hub import on_hub
from published import files_in, float_checkpoint, succeeds

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def run(name, *arguments, typed=""):
    printed = io.StringIO()
    with mock.patch.multiple(sys, argv=[name, *arguments], stdin=io.StringIO(typed), stdout=printed):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return printed.getvalue()


def test_chat():
    assert "Paris" in run("chat.py", MODEL, typed=f"{QUESTION}\n")


def test_pipeline():
    printed = run("text_pipeline.py", MODEL)
    assert re.search(r"q_proj +30 +4 ", printed) and "Paris" in printed


def test_plan():
    sizes = [int(size) for size in re.findall(r"bits: (\d+) MiB of weights", run("plan_first.py", MODEL))]
    assert 256 > sizes[0] > sizes[1] > sizes[2] > 0


@on_hub
def test_push_and_pull(hub, tmp_path):
    hub.put("org/base", files_in(float_checkpoint("float")))
    assert "user/packed gives the same logits: True" in run("push_and_pull.py", "packed", "org/base")
    assert hub.repos["user/packed"].private


def test_serve(tmp_path):
    folder, log = str(tmp_path / "packed"), tmp_path / "log"
    succeeds("quantize", MODEL, folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, EXAMPLES / "serve.py", folder, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | {"HF_HUB_OFFLINE": "1"}, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 600
        while f"running on http://127.0.0.1:{port}" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        body = {
            "model": folder,
            "messages": [{"role": "user", "content": QUESTION}],
            "max_tokens": 16,
            "temperature": 0,
        }
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
            assert "Paris" in json.load(response)["choices"][0]["message"]["content"]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
