"""Classifiers, rerankers and reward models, against transformers and sentence-transformers."""

import json

import pytest
import torch
from models.test_encoders import needs_network, vectors_of
from reciter import byte_tokenizer
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import HYBRID, TINY, draw_weights, metric, random_ids, save_lora, save_tiny, start
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from tokenmill import InvalidRequestError, LoRARequest, PoolerConfig, PoolingParams

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "Where does the mill stand?"
DOCUMENTS = ["The mill stands by the river.", "Bread is made of flour.", "", "Grüße aus der Mühle! " * 200]
PROMPTS = [random_ids(length, length) for length in (90, 1, 33)]
_MODERN = {"num_hidden_layers": 3, "local_attention": 16, "cls_token_id": 1, "sep_token_id": 2}
CLASSIFIERS = {
    "bert": ("bert", {}),
    "xlm-roberta": ("xlm-roberta", {}),
    "distilbert": ("distilbert", {"hidden_dim": 96}),
    "modernbert": ("modernbert", _MODERN),
    "modernbert-mean": ("modernbert", _MODERN | {"classifier_pooling": "mean", "classifier_bias": True}),
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", {"head_dim": 16}),
    "qwen3-next": ("qwen3_next", HYBRID | {"num_experts": 4, "num_experts_per_tok": 2}),
    "not built in": ("stablelm", {}),
}
PAIR_TEMPLATE = (
    "{% set texts = dict(system='Judge.') %}{% for m in messages %}{% if m.role == 'query' %}Q: {{ m.content }}\n"
    "{% elif m.role == 'document' %}D: {{ m.content }}\n{% else %}{{ m.content }}\n{% endif %}{% endfor %}Fits?"
)


def save_classifier(folder, model_type, maker=AutoModelForSequenceClassification, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **TINY | {"pad_token_id": 0, "num_labels": 3} | changes)
    model = maker.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    draw_weights(model, model_type)
    model.save_pretrained(folder)
    return model


def logits_of(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def assert_close(results, expected, tolerance=2e-4):
    for result, own in zip(results, expected, strict=True):
        torch.testing.assert_close(result.outputs.data, torch.as_tensor(own), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.usefixtures("poisoned_blocks")
def test_classes_and_their_logits(name, tmp_path):
    model_type, changes = CLASSIFIERS[name]
    model = save_classifier(tmp_path, model_type, **changes)
    llm, expected = start(tmp_path, max_num_batched_tokens=25), [logits_of(model, ids) for ids in PROMPTS]
    results = llm.classify(PROMPTS)
    assert_close(results, [logits.softmax(0) for logits in expected])
    assert (results[0].outputs.num_classes, results[0].prompt_token_ids) == (3, PROMPTS[0])
    assert_close(llm.encode(PROMPTS, PoolingParams(use_activation=False)), expected)
    with pytest.raises(InvalidRequestError, match="no output layer"):
        llm.generate([5, 6])


@pytest.mark.parametrize("name", ["bert", "modernbert", "llama"])
def test_a_class_for_each_token(name, tmp_path):
    model_type, changes = CLASSIFIERS[name]
    model = save_classifier(tmp_path, model_type, AutoModelForTokenClassification, **changes)
    llm = start(tmp_path, max_num_batched_tokens=25)
    assert_close(llm.encode(PROMPTS), [logits_of(model, ids).softmax(1) for ids in PROMPTS])
    states = [model.base_model(torch.tensor([ids]))[0][0] for ids in PROMPTS]
    assert_close(llm.encode(PROMPTS, pooling_task="token_embed"), map(torch.nn.functional.normalize, states))
    with pytest.raises(InvalidRequestError, match="Use the task token_classify"):
        llm.classify(PROMPTS)


def test_activations_follow_the_config(tmp_path):
    model = save_classifier(tmp_path, "llama")
    logits = logits_of(model, PROMPTS[0])
    for options, expected in [
        ({"hf_overrides": {"problem_type": "multi_label_classification"}}, logits.sigmoid()),
        ({"hf_overrides": {"problem_type": "regression"}, "convert": "classify"}, logits),
        ({"pooler_config": PoolerConfig(softmax=False)}, logits),
    ]:
        assert_close(start(tmp_path, **options).classify(PROMPTS[0]), [expected])
    with pytest.raises(InvalidRequestError, match="one label, and this has 3"):
        start(tmp_path).score("a", "b")


@pytest.mark.parametrize("architecture", ["Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"])
def test_qwens_reward_heads(architecture, tmp_path):
    body = save_tiny(tmp_path, "qwen2", architectures=None).model.model.requires_grad_(False)
    is_by_step = "Process" in architecture
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1 + is_by_step))
    stored = load_file(tmp_path / "model.safetensors") | head.requires_grad_(False).state_dict(prefix="score.")
    save_file(stored, tmp_path / "model.safetensors")
    byte_tokenizer(special_markers=["<extra_0>"]).save_pretrained(tmp_path)
    llm = start(tmp_path, hf_overrides={"architectures": [architecture]}, skip_tokenizer_init=False)
    [result] = llm.reward("One step.<extra_0>And a second.<extra_0>")
    rewards = head(body(torch.tensor([result.prompt_token_ids]))[0][0])
    assert_close([result], [rewards[[10, -1]].softmax(1) if is_by_step else rewards])


def test_a_sequence_classifier_gives_a_reward_for_each_token_and_takes_adapters(tmp_path):
    model = save_classifier(tmp_path, "llama", num_labels=1)
    adapted = save_lora(tmp_path / "lora", model, target_modules=["q_proj", "down_proj"])
    llm = start(tmp_path, enable_lora=True, max_num_batched_tokens=25)
    [plain], [other] = (
        llm.reward(PROMPTS[0], lora_request=each) for each in (None, LoRARequest("a", 1, tmp_path / "lora"))
    )
    for result, reference in ((plain, model), (other, adapted)):
        torch.testing.assert_close(
            result.outputs.data[-1], logits_of(reference, PROMPTS[0]).detach(), atol=2e-4, rtol=0
        )


@pytest.mark.slow
def test_a_classifier_over_several_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_SHARE_GPUS", "1")
    model = save_classifier(tmp_path, "modernbert", **_MODERN)
    llm = start(tmp_path, tensor_parallel_size=2, pipeline_parallel_size=2)
    assert_close(llm.classify(PROMPTS), [logits_of(model, ids).softmax(0) for ids in PROMPTS])
    llm.llm_engine.shutdown()


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    """A language model that reranks, as Qwen3-Reranker does."""
    tiny = save_tiny(tmp_path_factory.mktemp("judge"), "qwen3", head_dim=16)
    tokenizer = byte_tokenizer(markers=["yes", "no"])
    tokenizer.padding_side = "left"
    tokenizer.save_pretrained(tiny.folder)
    return tiny, tokenizer


def test_a_language_model_scores_by_two_logits_and_shares_the_query(judge):
    tiny, tokenizer = judge
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"], "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }  # fmt: skip
    llm = start(tiny.folder, skip_tokenizer_init=False, hf_overrides=overrides, runner="pooling")
    query, documents = QUERY * 3, [*DOCUMENTS[:2], "A long one. " * 90]

    def expected(results):
        labels = tokenizer.convert_tokens_to_ids(["no", "yes"])
        return [logits_of(tiny.model, each.prompt_token_ids)[-1, labels].softmax(0)[1].detach() for each in results]

    results = llm.score(query, documents, chat_template=PAIR_TEMPLATE)
    assert_close(results, expected(results))
    texts = [tokenizer.decode(each.prompt_token_ids) for each in results]
    assert texts[0] == f"Q: {query}\nD: {documents[0]}\nFits?"
    assert texts[2] == f"Q: {query}\nD: {documents[2]}"[:250] + "\nFits?"  # the context has 256 tokens
    assert [each.num_cached_tokens for each in results] == [0, 80, 80]
    joined = llm.score(query, documents[0])
    assert joined[0].prompt_token_ids == tokenizer(query, documents[0])["input_ids"]
    assert_close(joined, expected(joined))


def test_a_reranker_that_sentence_transformers_made_of_a_language_model(judge, tmp_path):
    reference = CrossEncoder(str(judge[0].folder), device="cpu", processor_kwargs={"chat_template": PAIR_TEMPLATE})
    reference.save(str(tmp_path))
    assert "LogitScore" in (tmp_path / "modules.json").read_text()
    expected = reference.predict([(QUERY, each) for each in DOCUMENTS[:2]], batch_size=1)
    assert_close(start(tmp_path, skip_tokenizer_init=False).score(QUERY, DOCUMENTS[:2]), expected)


@needs_network
def test_a_real_cross_encoder():
    reference, llm = CrossEncoder(RERANKER, device="cpu"), start(RERANKER, skip_tokenizer_init=False)
    assert_close(llm.score(QUERY, DOCUMENTS), reference.predict([(QUERY, each) for each in DOCUMENTS]))
    firsts, seconds = DOCUMENTS, [DOCUMENTS[3], QUERY, QUERY, DOCUMENTS[3][:300]]
    tokenizer = AutoTokenizer.from_pretrained(RERANKER)
    for limit in (9, 20, 512):
        expected = tokenizer(firsts, seconds, truncation=True, max_length=limit)["input_ids"]
        assert [each.prompt_token_ids for each in llm.score(firsts, seconds, truncate_prompt_tokens=limit)] == expected
    with pytest.raises(InvalidRequestError, match="maximum context length is 512"):
        llm.score(QUERY, DOCUMENTS, tokenization_kwargs={"truncation": False})
    with pytest.raises(InvalidRequestError, match="2 queries for 4 documents"):
        llm.score([QUERY] * 2, DOCUMENTS)
    assert metric(llm, "prefix_cache_hits") == 0


@needs_network
def test_a_real_classifier():
    texts = ["What a lovely mill!", "The bread was stale, and the miller rude."]
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(SENTIMENT),
        AutoTokenizer.from_pretrained(SENTIMENT),
    )
    expected = [logits_of(model, tokenizer(text)["input_ids"]).detach().softmax(0) for text in texts]
    assert_close(start(SENTIMENT, skip_tokenizer_init=False).classify(texts), expected, tolerance=1e-5)


@needs_network
def test_an_embedding_model_cuts_texts_as_sentence_transformers_does_and_scores_by_cosine():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["word " * 250 + "mill " * 50, DOCUMENTS[3], DOCUMENTS[0]]
    reference, llm = SentenceTransformer(name, device="cpu"), start(name, skip_tokenizer_init=False)
    vectors = torch.tensor(reference.encode(texts))
    torch.testing.assert_close(vectors_of(llm.embed(texts)), vectors, atol=1e-5, rtol=0)
    assert len(llm.embed(texts[0], truncate_prompt_tokens=400)[0].prompt_token_ids) == 302
    assert_close(llm.score(QUERY, texts), vectors @ torch.tensor(reference.encode(QUERY)), tolerance=1e-5)
    with pytest.raises(InvalidRequestError, match="no head for the task classify"):
        llm.classify(QUERY)


def test_pooler_config_overrides_the_checkpoint(tiny):
    llm = start(tiny.folder, pooler_config=json.dumps({"pooling_type": "MEAN", "normalize": False}))
    assert_close(llm.embed(PROMPTS[0]), [tiny.model.model(torch.tensor([PROMPTS[0]]))[0][0].mean(0).detach()])
    with pytest.raises(ValueError, match="no key 'enable_chunked_processing'"):
        start(tiny.folder, pooler_config={"enable_chunked_processing": True})
