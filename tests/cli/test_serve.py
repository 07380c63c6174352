"""Chat, completions and responses through real clients, on a tiny model with random weights."""

import concurrent.futures
import itertools
import json

import pytest
import torch
from published import float_checkpoint
from scripted import client_of, is_refused
from tiny import VOCAB
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for /v1/completions
ROUTES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "w5"}]},
    "/v1/completions": {"prompt": "w5"},
    "/v1/responses": {"input": "w5"},
}
CHAT, COMPLETIONS, RESPONSES = ROUTES
CONTEXT = 256


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its heads are of a size that is fused, so no logit depends on which drafts the timings chose."""
    fields = {"initializer_range": 0.2, "max_position_embeddings": CONTEXT, "head_dim": 32}
    return float_checkpoint(tmp_path_factory.mktemp("float"), **fields)


@pytest.fixture(scope="module")
def client(folder):
    # Float activations and so a float KV cache, since scores are compared with passes that have no cache.
    with client_of(folder, "--bits", 3, "--batch-size", 3, "--no-int8-activations") as client:
        yield client


@pytest.fixture(scope="module")
def model(client):
    return client.served.model.model


def words(tokens):
    return "".join(f" w{token}" for token in tokens if token != 2)


def alone(model, prompt, **settings):
    return model.generate(torch.tensor([prompt]), do_sample=False, **settings)[0, len(prompt) :].tolist()


def complete(client, prompt, **fields):
    fields = {"temperature": 0, "max_tokens": 8} | fields
    return client.openai.completions.create(model=client.served.name, prompt=prompt, **fields)


def chat(client, *texts, **fields):
    turns = [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]
    return client.openai.chat.completions.create(
        model=client.served.name, messages=turns, **{"temperature": 0} | fields
    )


def test_clients_that_come_and_go_get_what_generate_gives(client, model):
    prompts = [list(range(30, 31 + 5 * index)) for index in range(8)]
    expected = [words(alone(model, one, max_new_tokens=24 - len(one) // 2)).lstrip() for one in prompts]

    def streamed(prompt):
        chunks = chat(client, words(prompt), max_tokens=24 - len(prompt) // 2, stream=True)
        return [chunk.choices[0].delta.content or "" for chunk in chunks]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        streams = list(pool.map(streamed, prompts))
    assert ["".join(pieces) for pieces in streams] == expected and max(map(len, streams)) > 1
    assert chat(client, words(prompts[0]), max_tokens=24).choices[0].message.content == expected[0]


def test_a_completion_is_what_follows_each_prompt(client, model):
    prompts = [[5, 6, 7], [9]]
    answers = [alone(model, prompt, max_new_tokens=8) for prompt in prompts]
    expected = [*map(words, answers)]
    for given in (prompts, [words(prompt) for prompt in prompts]):
        reply = complete(client, given, n=2)
        assert [(one.index, one.text) for one in reply.choices] == [
            *enumerate(sorted(expected * 2, key=expected.index))
        ]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 2 * sum(map(len, answers)))
    assert complete(client, prompts[0], echo=True).choices[0].text == "w5 w6 w7" + expected[0]


def test_log_probabilities_are_the_model_s(client, model):
    prompt = list(range(40, 60))
    tokens = prompt + alone(model, prompt, max_new_tokens=3)
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    (choice,) = complete(client, prompt, max_tokens=3, echo=True, logprobs=2).choices
    table = choice.logprobs
    assert table.token_logprobs[0] is None and table.tokens == [f" w{token}" for token in tokens]
    assert table.token_logprobs[1:20] == pytest.approx(expected[range(19), prompt[1:]].tolist(), abs=1e-4)
    assert list(table.top_logprobs[1])[:2] == [f" w{token}" for token in expected[0].topk(2).indices]
    assert all(
        choice.text.startswith(token, at) for token, at in zip(table.tokens[1:], table.text_offset[1:], strict=True)
    )
    assert complete(client, prompt, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.tokens == table.tokens[:20]
    said = chat(client, words(prompt), max_tokens=3, logprobs=True, top_logprobs=4).choices[0].logprobs.content
    assert [one.logprob for one in said] == table.token_logprobs[20:]
    assert all(len(one.top_logprobs) == 4 and bytes(one.bytes) == one.top_logprobs[0].token.encode() for one in said)


def test_each_setting_reaches_the_sampler(client, model):
    def texts(**fields):
        return [choice.text for choice in complete(client, [5, 6, 7], extra_body=fields).choices]

    greedy, hot = texts(), {"temperature": 2, "seed": 1}
    assert len({*greedy, *texts(**hot, n=3)}) == 4 and texts(**hot, n=3)[:1] == texts(**hot)
    for cut in ({"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"generation_config": '{"do_sample": false}'}):
        assert texts(**hot, **cut) == greedy
    assert texts(logit_bias={"9": 100}) == [" w9" * 8] and texts(logit_bias={}, top_k=-1) == greedy
    first = int(greedy[0].split()[0][1:])
    others = [{"repetition_penalty": 0.2}, {"sequence_bias": [[[9], 50.0]]}, {"suppress_tokens": [first]}]
    for settings in [*others, {"bad_words_ids": [[first]]}, {"eos_token_id": first, "min_new_tokens": 8}]:
        expected = [words(alone(model, [5, 6, 7], max_new_tokens=8, **settings))]
        assert texts(generation_config=json.dumps(settings)) == expected != greedy


def test_a_second_turn_reads_only_what_is_new(client):
    question = words(range(100, 200))
    first = chat(client, question, max_tokens=4)
    turns = question, first.choices[0].message.content, words(range(3, 40))
    *_, last = chat(client, *turns, max_tokens=4, stream=True, stream_options={"include_usage": True})
    assert first.usage.prompt_tokens_details.cached_tokens == 0 and not last.choices
    assert last.usage.prompt_tokens_details.cached_tokens == 100


def test_the_context_ends_an_answer_and_refuses_a_prompt(client, monkeypatch):
    full = chat(client, "w5 " * (CONTEXT - 4), logit_bias={"2": -100})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (CONTEXT, "length")
    tokenizer, lengths = client.served.model.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **rest: lengths.append(len(text)) or encode(text, **rest))
    for count, stream in [(CONTEXT, False), (CONTEXT + 1, True), (1_000_000, False)]:
        reply = client.post(COMPLETIONS, json={"prompt": "w5 " * count, "stream": stream})
        assert is_refused(reply, f"at most {CONTEXT}", "prompt")
        assert reply.json()["error"]["code"] == "context_length_exceeded"
    assert sum(lengths) < 20_000


def test_a_response_whole_and_streamed(client):
    asked = {"model": client.served.name, "instructions": "w9", "input": "w5", "temperature": 0, "max_output_tokens": 6}
    whole = client.openai.responses.create(**asked, include=["message.output_text.logprobs"])
    assert whole.output_text == chat(client, "w9 w5", max_tokens=6).choices[0].message.content
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, len(whole.output[0].content[0].logprobs)) == (2, 6)
    with client.openai.responses.stream(**asked) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type.endswith("text.delta")) == whole.output_text
    assert events[-1].response.output_text == whole.output_text


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_ends_with_done(client, route):
    fields = {"stream": True, "generation_config": '{"max_new_tokens": 2}', "user": "me", "seed": None}
    reply = client.post(route, json=ROUTES[route] | fields, headers={"x-request-id": "mine"})
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n") and reply.headers["x-request-id"] == "mine"


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REFUSED = {
    CHAT: {
        "messages": [[], "w5", [{"role": "robot", "content": "w5"}], [{"role": "user"}], [{"content": "w5"}]],
        "tools": [[{"type": "function", "function": {"name": "add"}}], [{"type": "function"}], {}],
        "tool_choice": ["required", "always", {"type": "function", "function": {"name": "add"}}],
        "response_format": [{"type": "yaml"}, {"type": "json_schema"}, "json"],
        **{"n": [0, 129, 1.5, True], "top_logprobs": [2, 21], "reasoning_effort": ["low"], "store": [True]},
        **{"logit_bias": [{str(VOCAB): 1}, {"a": 1}, {"1": 101}], "stop": [["a"] * 33, "a" * 257], "top_p": [2]},
        **{"audio": [{"voice": "ash"}], "modalities": [["audio"]], "functions": [[]], "maxtokens": [1], "model": [5]},
        "generation_config": ["{", "[]", '{"guidance_scale": 2}', '{"sequence_bias": [[1.5]]}'],
    },
    COMPLETIONS: {
        "prompt": [None, "", [], [[]], [VOCAB], [-1], [5, "w5"], ["w5"] * 129, {}],
        **{"best_of": [2], "suffix": ["w5"], "logprobs": [21, True], "max_tokens": [-1, "1"], "stream": ["yes"]},
    },
    RESPONSES: {
        "input": [None, [], [{"type": "item_reference", "id": "a"}], [{"type": "function_call"}], [PICTURE]],
        **{"previous_response_id": ["a"], "background": [True], "truncation": ["auto"], "max_tool_calls": [1]},
        **{"tools": [[{"type": "web_search"}]], "include": [["file_search_call.results"]]},
    },
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_field_that_is_not_honoured_is_refused_by_name(client, route):
    for name, values in REFUSED[route].items():
        for value in values:
            reply = client.post(route, json=ROUTES[route] | {name: value})
            assert reply.status_code == 400 and is_refused(reply, name, name), (name, value, reply.text)


def test_odd_requests_get_openai_s_errors(client):
    for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 100_000):
        assert is_refused(client.post(COMPLETIONS, content=body, headers={"content-type": "application/json"}), "JSON")
    assert is_refused(client.post(COMPLETIONS, content=b'{"prompt": "w5"}'), "Content-Type")
    assert is_refused(client.post(CHAT, json={"messages": [{"role": "user", "content": [PICTURE]}]}), "takes no image")
    assert is_refused(client.post(COMPLETIONS, json={"prompt": "w5", "generation_config": '{"num_beams": 2}'}), "beams")
    assert is_refused(client.post("/v1/embeddings", json={"input": "w5"}), "only /v1/chat/completions")
    assert is_refused(client.get("/v1/files"), "Not Found", status=404)
    assert is_refused(client.get(CHAT), "Not Allowed", status=405)
    assert client.openai.models.retrieve(client.served.name).id == client.served.name
    assert CHAT in client.get("/openapi.json").json()["paths"]


def test_lm_eval_scores_as_it_does_in_process(client, model, folder, tmp_path, monkeypatch):
    evaluator = pytest.importorskip("lm_eval.evaluator")
    import datasets
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rows = [{"text": words(range(start, start + 12)), "choices": ["w7 w8", "w9", "w30 w4"]} for start in range(3, 9)]
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    shared = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "text"}
    tasks = [
        shared | {"task": "pick", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 1},
        shared | {"task": "read", "output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    ]

    def scores(runner):
        manager = TaskManager(include_defaults=False)
        found = evaluator.evaluate(runner, manager.load([*map(dict, tasks)]), bootstrap_iters=0)
        picks = [pick for sample in found["samples"]["pick"] for pick in sample["filtered_resps"]]
        return [
            *itertools.chain(*picks),
            found["results"]["pick"]["acc,none"],
            found["results"]["read"]["bits_per_byte,none"],
        ]

    remote = LocalCompletionsAPI(
        f"{client.base_url.join(COMPLETIONS)}", "huggingface", model=str(folder), batch_size=4, max_length=CONTEXT
    )
    local = HFLM(model, tokenizer=AutoTokenizer.from_pretrained(folder), batch_size=1)
    assert scores(remote) == pytest.approx(scores(local), rel=1e-5)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "t5"])
def test_other_kinds_of_model(tmp_path, family):
    fields = {"sliding_window": 4} if family == "mistral" else {}
    float_checkpoint(tmp_path, "gpt2" if family == "t5" else family, initializer_range=0.2, **fields)
    if family == "t5":
        sizes = dict(d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2, initializer_factor=5.0)
        T5ForConditionalGeneration(T5Config(vocab_size=VOCAB, decoder_start_token_id=0, **sizes)).save_pretrained(
            tmp_path
        )
    with client_of(tmp_path) as client:
        prompts, model = [[5, 6, 7], list(range(30, 50))], client.served.model.model
        starts = [1 if family == "t5" else len(prompt) for prompt in prompts]
        wholes = [model.generate(torch.tensor([one]), do_sample=False, max_new_tokens=8)[0].tolist() for one in prompts]
        expected = [words(whole[start:]).split() for whole, start in zip(wholes, starts, strict=True)]
        assert [choice.text.split() for choice in complete(client, prompts).choices] == expected and all(expected)
