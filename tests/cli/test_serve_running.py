"""The server is safe to leave running: its key, its limits, clients who leave, failures and signals."""

import http.client
import os
import re
import signal
import socket
import subprocess
import sys
import time

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from published import fails
from scripted import client_of, edit_json, is_refused, scripted_checkpoint

from hf_lowbit.engine.sampler import Sampler
from hf_lowbit_cli.serving import limits

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for /v1/completions
KEY = {"authorization": "Bearer sesame"}
ENDLESS = {"prompt": "z", "max_tokens": 10**6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = scripted_checkpoint(tmp_path_factory.mktemp("scripted"))
    edit_json(folder / "config.json", max_position_embeddings=10**6)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with client_of(folder, "--api-key", "sesame", "--batch-size", 2, "--max-queue", 1, "--no-draft") as client:
        yield client


def complete(client, prompt="A:", **fields):
    return client.openai.completions.create(model=client.served.name, prompt=prompt, **fields)


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics", headers=KEY).text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"hf_lowbit_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def comes_true(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_only_the_key_opens_it(client):
    for headers in ({}, {"authorization": "Bearer sesam"}, {"authorization": "sesame"}):
        for reply in (client.post("/v1/completions", json=ENDLESS, headers=headers), client.get("/metrics")):
            assert is_refused(reply, "key", status=401)
    assert client.get("/health").is_success and complete(client).choices[0].text == " 42"


def test_the_key_comes_from_the_environment_too(folder, monkeypatch):
    monkeypatch.setenv("HF_LOWBIT_API_KEY", "sesame\r\n")
    with client_of(folder, "--context-length", 8, "--cache-size", 0) as client:
        assert [client.get("/v1/models", headers=headers).status_code for headers in ({}, KEY)] == [401, 200]
        assert client.post("/v1/completions", json=ENDLESS, headers=KEY).json()["usage"]["total_tokens"] == 8
    monkeypatch.setenv("HF_LOWBIT_API_KEY", "")
    assert "key is empty" in fails("serve", folder, "--port", 0)


def test_it_does_not_listen_beyond_loopback_by_accident(folder, monkeypatch):
    monkeypatch.delenv("HF_LOWBIT_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in fails("serve", folder, "--port", taken.getsockname()[1])

    def stop_short(*_, **__):
        raise OSError(0, "it got so far")

    monkeypatch.setattr(socket, "create_server", stop_short)
    assert "--no-api-key" in fails("serve", folder, "--host", "0.0.0.0")
    for flags in (["--no-api-key"], ["--api-key", "sesame"]):
        assert "it got so far" in fails("serve", folder, "--host", "0.0.0.0", *flags)


def test_a_large_body_is_refused_before_it_is_read(client, monkeypatch):
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    connection.request("POST", "/v1/completions", headers=KEY | {"content-length": str(limits.BODY_BYTES + 1)})
    assert connection.getresponse().status == 413
    connection.close()
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert is_refused(
        client.post("/v1/completions", content=iter([bytes(600)] * 2), headers=KEY), "at most", status=413
    )


def test_a_full_queue_says_so_and_a_client_who_leaves_frees_its_rows(client):
    left = metric(client, "requests_total", status="499")
    with complete(client, **ENDLESS, n=3, stream=True):
        assert comes_true(lambda: (metric(client, "running_answers"), metric(client, "waiting_answers")) == (2, 1))
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError):
                complete(client, stream=stream)
    assert comes_true(lambda: client.served.worker.engine.is_idle)
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    body = '{"prompt": "z", "max_tokens": 1000000}'
    connection.request("POST", "/v1/completions", body, KEY | {"content-type": "application/json"})
    assert comes_true(lambda: metric(client, "running_answers") == 1)
    connection.close()
    assert comes_true(lambda: client.served.worker.engine.is_idle)
    assert metric(client, "requests_total", status="499", route="/v1/completions") == left + 2
    assert len(complete(client, n=5).choices) == 5


def test_one_request_s_failure_is_its_own(client, monkeypatch, caplog):
    pick, picks = Sampler.pick, []

    def fail_when_hot(self, logits):
        if self.temperature:
            picks.append(1 / (len(picks) < 2))
        return pick(self, logits)

    monkeypatch.setattr(Sampler, "pick", fail_when_hot)
    with complete(client, **ENDLESS, stream=True) as neighbour:
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(complete(client, "p", temperature=1, stream=True))
        with pytest.raises(openai.InternalServerError):
            complete(client, "p", temperature=1)
        made = metric(client, "generated_tokens_total")
        assert comes_true(lambda: metric(client, "generated_tokens_total") > made)
        assert next(neighbour).choices[0].text == "z" and "Traceback" in caplog.text
    assert comes_true(lambda: client.served.worker.engine.is_idle)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize(("sign", "status"), [("SIGTERM", 0), pytest.param("SIGINT", 130, marks=pytest.mark.slow)])
def test_a_signal_ends_it_cleanly(folder, sign, status):
    command = [sys.executable, "-m", "hf_lowbit", "serve", str(folder), "--port", "0"]
    # A job that a script starts in the background ignores Ctrl-C, and so would its children.
    options = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}, "preexec_fn": lambda: signal.signal(2, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            log = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", log)):
                log += (line := server.stderr.readline())
                assert line, log
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url[0], api_key="none", max_retries=0, http_client=direct)
            stream = client.completions.create(model=str(folder), **ENDLESS, stream=True)
            server.send_signal(getattr(signal, sign))
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert server.wait(60) == status and "Traceback" not in server.stderr.read()
        finally:
            server.kill()
