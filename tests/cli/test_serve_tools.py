"""Reasoning, calls of tools and structured output, on a model that recites a call."""

import concurrent.futures
import json
from typing import Literal

import pydantic
import pytest
from scripted import CALL, client_of, is_refused, tool_checkpoint
from transformers import AutoTokenizer

from hf_lowbit_cli.serving.readers import AnswerFormat, Call, Reasoning

NUMBER = {"type": "object", "properties": {"a": {"enum": [2, 3]}}, "required": ["a"], "additionalProperties": False}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "chèvre"]
    legs: int = pydantic.Field(ge=2, le=4)


class Home(pydantic.BaseModel, extra="forbid"):
    pets: list[Pet] = pydantic.Field(min_length=3, max_length=4)


TOOLS = [
    {"type": "function", "function": {"name": "add", "parameters": NUMBER}},
    {"type": "function", "function": {"name": "house", "parameters": Home.model_json_schema()}},
    {"type": "function", "function": {"name": "rest"}},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tool_checkpoint(tmp_path_factory.mktemp("tools"))


@pytest.fixture(scope="module")
def client(folder):
    with client_of(folder) as client:
        yield client


def asked(client, **fields):
    return {"model": client.served.name, "messages": [{"role": "user", "content": "@"}]} | fields


def answer(client, **fields):
    return client.openai.chat.completions.create(**asked(client, **fields)).choices[0]


def calls(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]


def test_reasoning_text_and_a_call_are_told_apart(client):
    with client.openai.chat.completions.stream(**asked(client, tools=TOOLS)) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (answer(client, tools=TOOLS), streamed):
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm", "Sure")
        assert (calls(choice), choice.finish_reason) == ([("add", {"a": 1})], "tool_calls")


def test_an_answer_goes_back_as_the_client_got_it(client):
    message = answer(client, tools=TOOLS).message
    turns = [message.model_dump(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "@"}]
    reply = client.openai.chat.completions.create(**asked(client, messages=turns))
    assert reply.usage.prompt_tokens == len(["<tool_call>", "1", "</tool_call>", *"Sure", "<|end|>", "@"])


def test_a_call_that_is_cut_short_or_not_allowed_is_text(client):
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        choice = answer(client, **fields)
        assert (choice.message.content, calls(choice), choice.finish_reason) == (f"Sure{CALL}", [], "stop")
    cut = answer(client, tools=TOOLS, stop='"arguments"')
    assert (cut.message.content, calls(cut)) == ('Sure<tool_call>{"name": "add", ', [])


def test_parallel_calls_can_be_turned_off(client):
    endless = {"tools": TOOLS, "max_tokens": 10, "logit_bias": {"3": -100}}
    assert [len(calls(answer(client, **endless, parallel_tool_calls=many))) for many in (True, False)] == [2, 1]


def test_a_forced_or_strict_call_fits_its_schema(client):
    named = answer(client, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "house"}}, temperature=1)
    ((name, arguments),) = calls(named)
    assert (name, named.finish_reason, named.message.content) == ("house", "tool_calls", None) and Home(**arguments)
    some = asked(client, tools=TOOLS[::2], tool_choice="required", temperature=1, seed=0, n=24)
    found = {str(*calls(choice)) for choice in client.openai.chat.completions.create(**some).choices}
    assert found == {"('add', {'a': 2})", "('add', {'a': 3})", "('rest', {})"}
    strict = answer(client, tools=[{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}])
    assert (strict.message.content, calls(strict)) == ("Sure", [("add", {"a": 2})])


def test_schemas_hold_in_a_batch_beside_free_answers(client):
    def one(seed):
        if seed % 3 == 0:
            return answer(client).message.content
        # The prompt has the answer's words, so that there are drafts.
        text = json.dumps({"pets": [{"kind": "cat", "legs": 9}] * 3})
        fields = asked(
            client, response_format=Home, temperature=1, seed=seed, messages=[{"role": "user", "content": text}]
        )
        return client.openai.chat.completions.parse(**fields).choices[0].message.parsed

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(one, range(6)))
    assert answers[::3] == [f"Sure{CALL}"] * 2 and len({str(home.pets) for home in answers[1::3] + answers[2::3]}) > 1
    assert one(1) == answers[1]
    closing = str(client.served.model.tokenizer.convert_tokens_to_ids("}"))
    plain = answer(client, response_format={"type": "json_object"}, logit_bias={closing: 50}).message.content
    assert isinstance(json.loads(plain), dict)


def test_a_schema_that_cannot_be_enforced_is_refused(client):
    loose = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    for schema, reason in [
        (loose, "uniqueItems"),
        ({"$ref": "#/nowhere"}, "cannot be enforced"),
        ({"$ref": "other.json"}, "cannot be enforced"),
        ({"const": "a" * 70_000}, "at most 65536"),
    ]:
        wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        reply = client.post("/v1/chat/completions", json=asked(client, response_format=wanted))
        assert is_refused(reply, reason, "response_format"), reply.text


def test_responses_carry_calls_and_schemas(client):
    fields = {"model": client.served.name, "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    with client.openai.responses.stream(input="@", **fields) as stream:
        first = stream.get_final_response()
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text, call.name, call.arguments) == ("Hm", "Sure", "add", '{"a": 1}')
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "@"}
    forced = {"tool_choice": {"type": "function", "name": "add"}}
    second = client.openai.responses.create(input=[*first.output, result], **fields, **forced)
    assert second.usage.input_tokens == len("add ") + 9 and second.output[0].arguments == '{"a": 2}'
    assert client.openai.responses.parse(model=client.served.name, input="@", text_format=Pet).output_parsed.legs == 2


OWN = {"start_anchor": "A:", "fields": {"thinking": {"open": "[", "close": "]"}, "content": {}}}


@pytest.mark.parametrize(
    ("marks", "prompt", "text", "expected"),
    [
        ("<think>", "<think>\n", "Hm\n</think>\n\nYes", ("Hm", "Yes", [])),
        ("<think>", "<think>a</think>", "Yes <b", ("", "Yes <b", [])),
        (
            "<tool_call> <parameter=",
            "",
            "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>",
            ("", "", [("add", '{"a": 2}')]),
        ),
        (
            "<|channel> <|tool_call>",
            "",
            '<|channel>thought\nHm<channel|><|tool_call>call:add{a:2,b:<|"|>é<|"|>}<tool_call|>',
            ("Hm", "", [("add", '{"a": 2, "b": "é"}')]),
        ),
        (OWN, "A:[H", "m]Yes", ("m", "Yes", [])),
    ],
)
def test_each_convention_is_read_letter_by_letter(folder, marks, prompt, text, expected):
    options = {"response_template": marks} if marks is OWN else {}
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.chat_template = str(marks)
    tools = [
        {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
    ]
    reader = AnswerFormat(tokenizer).reader(prompt, tools, 9)
    pieces = [piece for letter in [*text, ""] for piece in reader.read(letter, not letter)]
    thought, said = ("".join(piece for piece in pieces if type(piece) is kind) for kind in (Reasoning, str))
    assert (thought, said, [(piece.name, piece.arguments) for piece in pieces if type(piece) is Call]) == expected
