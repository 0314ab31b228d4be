"""Reranking, classes and Cohere's embeddings over HTTP, against sentence-transformers and transformers."""

import base64
import json

import cohere
import numpy as np
import pytest
import torch
from models.test_classifiers import DOCUMENTS, QUERY, RERANKER, logits_of, save_classifier
from models.test_encoders import needs_network
from reciter import byte_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import serving


@pytest.fixture(scope="module")
def reranker():
    with serving(RERANKER, key="secret", env={"VLLM_API_KEY": "secret"}) as running:
        yield running


@pytest.fixture(scope="module")
def scores():
    return CrossEncoder(RERANKER, device="cpu").predict([(QUERY, each) for each in DOCUMENTS]).tolist()


@needs_network
def test_coheres_clients_rerank(reranker, scores):
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[:3]
    for kind in (cohere.Client, cohere.ClientV2):
        reply = kind("secret", base_url=reranker.url).rerank(model=RERANKER, query=QUERY, documents=DOCUMENTS, top_n=3)
        assert [each.index for each in reply.results] == best
        assert [each.relevance_score for each in reply.results] == pytest.approx([scores[n] for n in best], abs=1e-4)
    reply = reranker.json("/rerank", {"query": QUERY, "documents": [{"text": DOCUMENTS[0]}], "max_tokens_per_doc": 2})
    assert reply["results"][0]["document"]["text"] == DOCUMENTS[0]
    assert reply["usage"] == {"prompt_tokens": 11, "total_tokens": 11}
    assert reranker.request("/v2/rerank", {"query": QUERY, "documents": DOCUMENTS}, headers={})[0] == 401


@needs_network
def test_scores_under_every_spelling(reranker, scores):
    for path, first, second in [
        ("/score", "text_1", "text_2"), ("/v1/score", "queries", "documents"), ("/invocations", "data_1", "data_2"),
    ]:  # fmt: skip
        reply = reranker.json(path, {first: QUERY, second: DOCUMENTS})
        assert [each["score"] for each in reply["data"]] == pytest.approx(scores, abs=1e-4)
    for body, message in [
        ({"documents": []}, "a list of at least one"),
        ({"documents": [{"content": []}]}, "a list of at least one"),
        ({"documents": ["\ud800"]}, "not valid Unicode"),
        ({"documents": ["a"], "instruction": "Be kind."}, "needs a chat template"),
        ({"documents": ["a"], "truncate_prompt_tokens": 3}, "at least 5"),
        ({"documents": ["a"] * 5000}, "--max-prompts-per-request"),
    ]:
        assert message in reranker.json("/rerank", {"query": QUERY} | body, status=400)["error"]["message"]


def test_classes_and_pooling(tmp_path):
    model = save_classifier(tmp_path, "llama", id2label={0: "dry", 1: "wet", 2: "damp"})
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    logits = logits_of(model, tokenizer.encode(QUERY))
    with serving(tmp_path, "--runner", "pooling") as server:
        for path in ("/classify", "/invocations"):
            [item] = server.json(path, {"input": [QUERY]})["data"]
            assert (item["label"], item["num_classes"]) == (model.config.id2label[int(logits.argmax())], 3)
            assert item["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)
        body = {"input": QUERY, "task": "token_classify", "use_activation": False}
        [rows] = (each["data"] for each in server.json("/pooling", body)["data"])
        assert (len(rows), rows[-1]) == (len(QUERY) + 1, pytest.approx(logits.tolist(), abs=1e-4))
        [text] = (each["data"] for each in server.json("/pooling", body | {"encoding_format": "base64"})["data"])
        assert np.frombuffer(base64.b64decode(text), np.float32).reshape(-1, 3).tolist() == rows
        server.json("/pooling", body | {"task": "plugin"}, status=400)


@needs_network
def test_coheres_client_embeds_with_the_checkpoints_prefixes(tmp_path):
    reference = SentenceTransformer(
        "intfloat/e5-small-v2", device="cpu", prompts={"query": "query: ", "passage": "p: "}
    )
    reference.save(str(tmp_path))
    assert json.loads((tmp_path / "config_sentence_transformers.json").read_text())["prompts"]["query"]
    with serving(tmp_path) as server:
        client = cohere.ClientV2("none", base_url=server.url)
        for kind, name in (("search_query", "query"), ("search_document", "passage"), ("clustering", None)):
            types = ["float", "binary", "ubinary"]
            got = client.embed(model=str(tmp_path), texts=DOCUMENTS[::3], input_type=kind, embedding_types=types)
            expected = reference.encode(DOCUMENTS[::3], prompt_name=name)
            torch.testing.assert_close(torch.tensor(got.embeddings.float_), torch.tensor(expected), atol=1e-5, rtol=0)
        for precision in types[1:]:
            assert getattr(got.embeddings, precision) == reference.encode(DOCUMENTS[::3], precision=precision).tolist()
        refusal = server.json("/v2/embed", {"texts": DOCUMENTS[3:], "truncate": "NONE"}, status=400)
        assert "maximum context length" in refusal["error"]["message"]
