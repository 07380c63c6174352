"""Embeddings, reranking, transcription and decisions give what the same model gives in process."""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from doc_stand_ins import speech_model
from scripted import client_of, edit_json, is_refused, tool_checkpoint
from tiny import saved
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

from hf_lowbit import LowBitConfig
from hf_lowbit_cli.serving import limits

TEXTS = ["a b c", "d", "c a d d", *["b"] * 32]
CONTROL_TOKENS = list(range(50257, 50364))
"""Whisper's. A random model would repeat one, and so say nothing."""
PACKED = {"model_kwargs": {"quantization_config": LowBitConfig(bits=8)}}


def bert(kind, folder):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcd"]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=16).save_pretrained(folder)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, num_labels=1)
    return str(saved(kind(BertConfig(vocab_size=len(words), initializer_range=0.1, **sizes)), folder))


def ranked(client, **fields):
    return client.post("/v1/rerank", json={"query": "d", "documents": TEXTS[:3]} | fields)


def test_embeddings(tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), str(tmp_path / "model")
    library.SentenceTransformer(bert(BertModel, tmp_path / "bert")).save(name, create_model_card=False)
    expected = library.SentenceTransformer(name, **PACKED).encode(TEXTS)
    with client_of(name, "--bits", 8) as client:
        for form in ({}, {"encoding_format": "float"}):
            reply = client.openai.embeddings.create(model=name, input=TEXTS, **form)
            assert np.allclose([one.embedding for one in reply.data], expected, atol=1e-5)
        assert reply.usage.prompt_tokens == sum(len(text.split()) + 2 for text in TEXTS)
        short = client.openai.embeddings.create(model=name, input=TEXTS[0], dimensions=8).data[0].embedding
        assert np.allclose(short, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-5)
        assert ranked(client).json()["results"][0]["document"] == {"text": "d"}
        for field, value in [("input", "a " * 15), ("input", []), ("input", [[5]]), ("dimensions", 65)]:
            assert is_refused(client.post("/v1/embeddings", json={"input": "a"} | {field: value}), field, field)
        assert is_refused(client.post("/v1/completions", json={"prompt": "a"}), "only /v1/embeddings, /v1/rerank")


def test_reranking(tmp_path):
    library, name = pytest.importorskip("sentence_transformers"), bert(BertForSequenceClassification, tmp_path)
    expected = library.CrossEncoder(name, **PACKED).rank("d", TEXTS[:3], top_k=2)
    with client_of(name, "--bits", 8) as client:
        results = ranked(client, top_n=2, return_documents=False).json()["results"]
        assert results == [
            {"index": one["corpus_id"], "relevance_score": pytest.approx(one["score"])} for one in expected
        ]
        assert is_refused(ranked(client, documents=["a " * 13]), "at most 16", "documents")
        assert is_refused(ranked(client, documents=[{"title": "a"}]), "text", "documents")


def test_transcription(tmp_path, monkeypatch):
    soundfile, route = pytest.importorskip("soundfile"), "/v1/audio/transcriptions"
    speech_model(tmp_path / "speech")
    edit_json(tmp_path / "speech" / "generation_config.json", suppress_tokens=CONTROL_TOKENS)
    clip = np.sin(np.arange(16_000, dtype=np.float32) * 0.2) / 4
    soundfile.write(file := io.BytesIO(), clip, 16_000, "FLOAT", format="WAV")
    soundfile.write(tmp_path / "private.wav", clip, 16_000)
    with client_of(tmp_path / "speech") as client:

        def heard(**fields):
            fields = {"model": client.served.name, "file": ("a.wav", file.getvalue())} | fields
            return client.openai.audio.transcriptions.create(**fields)

        listener, calls = client.served.model, []
        (expected,) = listener.transcriber.transcribe_clips([clip])
        assert heard().text == expected and expected
        generate = listener.model.generate
        monkeypatch.setattr(listener.model, "generate", lambda **given: calls.append(given) or generate(**given))
        *_, done = heard(stream=True, language="fr", prompt="Oui")
        assert done.type == "transcript.text.done" and calls[0]["language"] == "fr"
        assert listener.tokenizer.decode(calls[0]["prompt_ids"]).endswith("Oui")
        verbose = heard(response_format="verbose_json", language="en")
        assert verbose.duration == 1 and verbose.segments[0].text in verbose.text
        assert heard(response_format="srt", language="en").startswith("1\n00:00:0")

        def refused(reason, content=None, status=400, **data):
            return is_refused(
                client.post(route, data=data, files={"file": content or file.getvalue()}), reason, None, status
            )

        path = str(tmp_path / "private.wav")
        assert refused("as audio", path.encode()) and refused("as audio", base64.b64decode("/folder/file"))
        assert is_refused(client.post(route, data={"file": path}), "file", "file")
        assert refused("only the model", model=str(tmp_path)) and refused("temperature", temperature="warm")
        assert refused("response_format", response_format="diarized_json") and refused("klingon", language="klingon")
        monkeypatch.setattr(limits, "AUDIO_SECONDS", 0.5)
        assert refused("at most", status=413)


def test_decisions(tmp_path):

    asked = {"state": "It is red.", "questions": {"red": {"type": "noul", "instructions": "Is it red?"}}}
    with client_of(tool_checkpoint(tmp_path)) as client:
        reply, answerer = client.post("/v1/systemone", json=asked), client.served.model
        if not hasattr(transformers, "DecisionPipeline"):
            assert is_refused(reply, "later Transformers")
            return
        assert reply.is_success, reply.text
        pipeline = transformers.DecisionPipeline(model=answerer.model, tokenizer=answerer.tokenizer)
        assert reply.json()["answers"] == pipeline(asked)
