"""The server reads and fetches nothing on a client's word."""

import base64
import http.server
import io
import json
import threading

import PIL.Image
import pytest
from published import float_checkpoint
from scripted import client_of, is_refused
from tiny import tiny_model
from transformers import AutoTokenizer, CLIPImageProcessor, LlavaConfig, LlavaForConditionalGeneration, LlavaProcessor

from hf_lowbit import quantize
from hf_lowbit_cli.serving import media

TEMPLATE = "{{ greeting }} {% for part in messages[-1].content %}{{ part.text or 'w3 ' }} {% endfor %}"
QUESTIONS = {"red": {"type": "noul", "instructions": "w5"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    vision = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, patch_size=8)
    config = LlavaConfig(
        vision_config=vision | {"image_size": 16}, text_config=tiny_model().config, image_token_index=3
    )
    quantize(LlavaForConditionalGeneration(config)).save_pretrained(folder)
    words = float_checkpoint(tmp_path_factory.mktemp("text"))
    tokenizer = AutoTokenizer.from_pretrained(words, extra_special_tokens={"image_token": "w3"})
    pixels = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    LlavaProcessor(pixels, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with client_of(folder) as client:
        yield client


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    PIL.Image.new("RGB", (20, 20), "red").save(path := tmp_path_factory.mktemp("private") / "photo", "png")
    return path


@pytest.fixture(scope="module")
def web(image):
    """The image's URL on a server of our own, and the requests that this got."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(image.read_bytes())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/photo", asked
        server.shutdown()


def chat(client, *parts, **fields):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "w5"}]}]
    return client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1} | fields)


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def test_no_part_of_a_message_names_a_file_or_an_address(client, image, web):
    web[1].clear()
    for place in (str(image), image.as_uri(), web[0], f"data:image/png;base64,/../..{image}", [str(image)]):
        parts = [{"type": kind, kind: {"url": place}} for kind in ("image_url", "video_url", "audio_url")]
        parts += [{"type": kind, "image_url": place} for kind in ("image_url", "input_image")]
        for part in [*parts, {"type": "input_audio", "input_audio": place}]:
            assert is_refused(chat(client, part), "does not open")
            turn, result = {"role": "user", "content": [part]}, {"type": "function_call_output", "output": [part]}
            for items in ([part], [turn], [{"role": "user", "content": "w5"}, result | {"call_id": "a"}]):
                assert is_refused(client.post("/v1/responses", json={"input": items}), "does not open")
    assert not web[1]


def test_bare_base64_is_never_taken_for_a_path():
    audio = media.media_part({"type": "input_audio", "input_audio": {"data": "/folder/file"}, "path": "/file"}, False)
    assert audio == {"type": "audio", "url": "data:audio/wav;base64,/folder/file"}
    asset = media.checked_asset({"data_base64": "/folder/file"}, False)
    assert asset["data_base64"] == "data:image/png;base64,/folder/file"


def test_a_processor_s_own_kinds_of_part_do_not_pass(client, image):
    for key in ("url", "path", "image"):
        assert is_refused(chat(client, {"type": "image", key: str(image)}), "a part's type")


def test_no_other_field_names_one(client, folder, image):
    for variables in ({"images": str(image)}, {"processor_kwargs": {"images": [str(image)]}}, {"chat_template": "w5"}):
        assert is_refused(chat(client, chat_template_kwargs=variables), "template's variables")
    for name in ("custom_generate", "assistant_model", "trust_remote_code"):
        assert is_refused(chat(client, generation_config=json.dumps({name: str(folder)})), name)
    decision = {"state": "it", "questions": QUESTIONS, "assets": {"it": {"data_base64": f"{image.parent}/./photo"}}}
    assert is_refused(client.post("/v1/systemone", json=decision), "does not open")


def test_no_other_model_is_loaded_or_listed(client, folder, tmp_path):
    other = {"model": str(float_checkpoint(tmp_path))}
    assert is_refused(chat(client, **other), "only the model")
    assert is_refused(client.post("/load_model", json=other), "only the model")
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [str(folder)]
    assert '"ready"' in client.post("/load_model", json={"model": str(folder)}).text
    assert client.post("/reset").is_success and client.get("/health").is_success and chat(client).is_success


def test_what_a_client_sends_itself_is_read(client, image):
    def prompt_tokens(*parts, **fields):
        return chat(client, *parts, **fields).json()["usage"]["prompt_tokens"]

    content = base64.b64encode(image.read_bytes()).decode()
    assert prompt_tokens(picture(f"data:image/png;base64,{content}")) == prompt_tokens() + 4
    assert prompt_tokens(chat_template_kwargs={"greeting": "w7 w8", "unused": "w9"}) == prompt_tokens() + 2
    assert prompt_tokens({"type": "text", "text": str(image)}) > prompt_tokens()


def test_an_image_changes_the_answer_whatever_came_before(client):
    def scores(colour):
        PIL.Image.new("RGB", (20, 20), colour).save(file := io.BytesIO(), "png")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        reply = chat(client, picture(url), {"type": "text", "text": "w9 " * 40}, logprobs=True, max_tokens=3)
        return reply.json()["choices"][0]["logprobs"]

    assert scores("red") == scores("red") != scores("blue")


def test_a_flag_allows_the_web_and_still_no_file(folder, image, web, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    web[1].clear()
    with client_of(folder, "--fetch-media") as client:
        assert chat(client, picture(web[0])).is_success and web[1] == ["/photo"]
        assert is_refused(chat(client, picture(str(image))), "does not open")
