import concurrent.futures
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
import torch
from published import fails, float_checkpoint, succeeds
from tiny import load, tiny_model
from transformers import AutoTokenizer

from hf_lowbit import LowBitConfig, compat, quantize
from hf_lowbit.text.stops import AnswerStream
from hf_lowbit_cli.serving.engine import Engine
from hf_lowbit_cli.serving.requests import generation_settings

needs_engine = pytest.mark.skipif(not compat.server_takes_an_engine(), reason="this Transformers takes no engine")
EXACT = {"compute_dtype": "float32", "int8_activations": False, "kv_bits": None}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return float_checkpoint(tmp_path_factory.mktemp("float"), initializer_range=0.2, max_position_embeddings=64)


def packed(model_type="llama", **fields):
    return quantize(tiny_model(model_type, initializer_range=0.2, **fields), LowBitConfig(**EXACT))


def alone(model, prompt, **settings):
    settings = {"do_sample": False} | settings
    return model.generate(torch.tensor([prompt]), **settings)[0, len(prompt) :].tolist()


def ask(engine, request_id, prompt, streamed=False, **settings):
    inputs = {"input_ids": torch.tensor([prompt], dtype=torch.long)}
    engine.put(("generate", request_id, inputs, {"do_sample": False} | settings, streamed))


def drain(engine):
    """By request, the streamed tokens and the result."""
    streams, results = {}, {}
    while engine.unfinished:
        engine.work()
    while not engine.results.empty():
        ids, tokens, finished = engine.results.get()
        for request_id, token in zip(ids, tokens, strict=True):
            streams.setdefault(request_id, []).append(token)
        results |= dict(finished)
    return streams, results


@pytest.mark.parametrize(
    ("model_type", "fields", "most_rows"), [("llama", {}, 3), ("gpt2", {}, 3), ("mistral", {"sliding_window": 4}, 1)]
)
def test_requests_that_join_and_leave_get_their_own_answers(model_type, fields, most_rows):
    model, rows = packed(model_type, **fields), []
    requests = [
        (list(range(5, 5 + length)), new) for length, new in [(3, 16), (12, 4), (1, 9), (7, 1), (20, 6), (2, 5)]
    ]
    expected = {index: alone(model, prompt, max_new_tokens=new) for index, (prompt, new) in enumerate(requests)}
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output.logits)))
    engine = Engine(model, None, batch_size=3)
    for index, (prompt, new) in enumerate(requests):
        ask(engine, index, prompt, streamed=True, max_new_tokens=new)
        engine.work()
        if engine.unfinished and index % 2 == 0:
            engine.work()
    assert drain(engine) == (expected, expected) and max(rows) == most_rows


def test_each_request_keeps_its_settings_and_its_mistakes(folder):
    model, tokenizer, prompt = load(folder, **EXACT), AutoTokenizer.from_pretrained(folder), [5, 6, 7]
    engine, sampled = Engine(model, tokenizer, 16), {"do_sample": True, "temperature": 2.0, "top_p": 0.9}
    ask(engine, 0, prompt, max_new_tokens=8, seed=1, **sampled)
    by_itself = drain(engine)[1][0]
    usual = [{"sequence_bias": {(9,): 50.0}}, {"repetition_penalty": 0.2}, {"num_beams": 3}, {}]
    others = [sampled | {"seed": 1}, sampled | {"seed": 2}, sampled | {"temperature": -1.0}]
    for index, settings in enumerate([*usual, *others, {"sequence_bias": {(9999,): 1.0}}]):
        ask(engine, index, prompt, max_new_tokens=8, **settings)
    ask(engine, "empty", [], max_new_tokens=8)
    ask(engine, "long", [5] * 60, max_new_tokens=1000, min_new_tokens=4)
    results = drain(engine)[1]
    assert [results[index] for index in range(4)] == [alone(model, prompt, max_new_tokens=8, **one) for one in usual]
    assert results[4] == by_itself != results[5] and len(results["long"]) == 4
    assert all(isinstance(results[key], ValueError) for key in (6, 7, "empty"))


@pytest.mark.parametrize("fields", [{}, {"sliding_window": 4}], ids=["batched", "alone"])
def test_a_stop_string_ends_the_answer_and_is_left_out(fields):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    engine = Engine(model := packed("mistral" if fields else "llama", **fields), tokenizer, 2)
    whole = alone(model, [5, 6], max_new_tokens=12)
    ask(engine, 0, [5, 6], streamed=True, max_new_tokens=12, stop_strings=tokenizer.decode(whole[3:5]))
    ask(engine, 1, [5, 6], streamed=True, max_new_tokens=12, stop_strings=[tokenizer.decode(whole[-2:]) + "never"])
    assert drain(engine) == ({0: whole[:3], 1: whole},) * 2


@pytest.mark.parametrize("stop", ["girl", " young g", "irl", "ng gi", "Once", "。", "\n", "ébut", "absent"])
def test_a_stream_is_the_text_before_the_stop_string(stop):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    text, stream = "Once a young gnome met a young girl 天気。Début.\n\nYes, a", AnswerStream(tokenizer, stop)
    stream.put(torch.tensor([tokenizer.encode(f"A prompt with {stop}")]))
    for count, token in enumerate(tokens := tokenizer.encode(text), 1):
        stream.put(torch.tensor([token]))
        assert bool(stream.is_stopped(torch.zeros(1, 1))) == (stop in tokenizer.decode(tokens[:count]))
    early = tokenizer.decode(stream.tokens)
    stream.end()
    assert tokenizer.decode(stream.tokens) == text.partition(stop)[0]
    assert len(text.partition(stop)[0]) - len(early) < len(" young")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_company_changes_no_logit_with_a_cache_of_8_bits(dtype):
    model = quantize(tiny_model(hidden_size=128, initializer_range=0.2), LowBitConfig(compute_dtype=dtype, kv_bits=8))

    def first_row_s_logits(others):
        engine, seen = Engine(model, None, 4), []
        ask(engine, 0, [5, 6, 7], max_new_tokens=12, min_new_tokens=12)
        engine.work()
        next(iter(engine.running)).processors.append(lambda ids, scores: seen.append(scores) or scores)
        for index in range(1, others + 1):
            engine.work()
            ask(engine, index, list(range(9, 9 + 4 * index)), max_new_tokens=3)
            engine.work()
        drain(engine)
        return torch.cat(seen)

    assert torch.equal(first_row_s_logits(3), first_row_s_logits(0))


def test_a_request_means_what_it_does_to_openai_s_api():
    engine, prompt = Engine(model := packed(), None, 8), [5, 6, 7]
    unsampled = {"temperature": 2.0, "generation_config": json.dumps({"do_sample": False})}
    cases = [{"temperature": 2.0}, {"top_p": 0.99}, unsampled, {"temperature": 0.0}, {}]
    for index, settings in enumerate([*map(generation_settings, cases), {"sequence_bias": {(9,): 100}}]):
        ask(engine, index, prompt, **{"max_new_tokens": 8, "seed": 1, "do_sample": None} | settings)
    results, greedy = drain(engine)[1], alone(model, prompt, max_new_tokens=8)
    assert [results[index] == greedy for index in range(5)] == [False, False, True, True, True]
    assert all(len(result) == 8 for result in results.values()) and results[5] == [9] * 8


def test_a_cancelled_request_stops_and_the_rest_go_on():
    engine = Engine(model := packed(), None, 2)
    for index in range(3):
        ask(engine, index, [5 + index], streamed=True, max_new_tokens=12)
        engine.work()
    engine.put(("cancel", 0))
    engine.put(("cancel", 2))
    streams = drain(engine)[0]
    assert len(streams[0]) == 2 and streams[1] == alone(model, [6], max_new_tokens=12) and 2 not in streams


def test_a_failed_pass_ends_its_requests_and_not_the_engine():
    engine = Engine(model := packed(), None, 2)
    ask(engine, 0, [5], max_new_tokens=4)
    engine.work()
    with model.register_forward_hook(lambda *_: 1 / 0):
        assert isinstance(drain(engine)[1][0], ZeroDivisionError)
    ask(engine, 1, [5], max_new_tokens=4)
    assert drain(engine)[1] == {1: alone(model, [5], max_new_tokens=4)}


@needs_engine
def test_a_port_that_is_taken(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in fails("serve", folder, "--port", taken.getsockname()[1])


def test_an_older_server_says_what_it_takes(folder, monkeypatch):
    monkeypatch.setattr(compat, "server_takes_an_engine", lambda: False)
    assert "hf-lowbit quantize" in fails("serve", folder)


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "hf_lowbit", "serve", *map(str, arguments), "--port", "0"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    # A job that a script starts in the background ignores Ctrl-C, and so would its children.
    options = {"env": environment, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            log = ""
            while not (address := re.search(r"http://\S+:\d+", log)):
                log += (line := server.stderr.readline())
                assert line, log
            assert address[0].startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield server, openai.OpenAI(base_url=f"{address[0]}/v1", api_key="none", max_retries=0, http_client=direct)
        finally:
            server.kill()


@needs_engine
def test_the_openai_client_gets_what_generate_gives(folder):
    model, tokenizer = load(folder, bits=3, **EXACT), AutoTokenizer.from_pretrained(folder)
    prompts = [list(range(30, 31 + 3 * index)) for index in range(8)]
    flags = ["--bits", 3, "--compute-dtype", "float32", "--no-int8-activations", "--kv-bits", "none"]
    with serving(folder, *flags) as (server, client):

        def complete(prompt, **options):
            messages = [{"role": "user", "content": tokenizer.decode(prompt)}]
            return client.chat.completions.create(model=str(folder), messages=messages, temperature=0, **options)

        def streamed(prompt):
            return [chunk.choices[0].delta.content for chunk in complete(prompt, max_tokens=24, stream=True)]

        expected = [tokenizer.decode(alone(model, one, max_new_tokens=24), skip_special_tokens=True) for one in prompts]
        assert [one.id for one in client.models.list()] == [str(folder)]
        assert complete(prompts[0], max_tokens=24).choices[0].message.content == expected[0]
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            streams = [list(filter(None, pieces)) for pieces in pool.map(streamed, prompts)]
        assert ["".join(pieces) for pieces in streams] == expected and max(map(len, streams)) > 1

        full = complete([5] * 60)
        assert (full.usage.total_tokens, full.choices[0].finish_reason) == (64, "length")
        with pytest.raises(openai.BadRequestError) as refused:
            complete([5] * 64)
        assert "at most 64" in refused.value.response.text
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 130 and "Traceback" not in server.stderr.read()


@pytest.mark.slow
def test_any_version_serves_a_packed_checkpoint(folder, tmp_path):
    succeeds("quantize", folder, tmp_path)
    with serving(tmp_path) as (_, client):
        answer = client.completions.create(model=str(tmp_path), prompt="w5 w6", max_tokens=3, temperature=0)
        assert answer.usage.completion_tokens == 3
