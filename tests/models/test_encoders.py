"""BERT-style encoders against transformers and sentence-transformers."""

import json
import os

import pytest
import torch
from support import TINY, metric, random_ids, start
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM

from tokenmill import InvalidRequestError, PoolingParams

TEXTS = ["The mill stood by the river.", "Hi", "Grüße aus der MÜHLE! " * 12, "The mill stood by the road."]
needs_network = pytest.mark.skipif("TOKENMILL_TEST_MODEL" in os.environ, reason="needs the network")


def vectors_of(results):
    return torch.tensor([result.outputs.embedding for result in results])


@pytest.mark.parametrize(
    ("model_type", "maker"), [("bert", AutoModel), ("bert", AutoModelForMaskedLM), ("xlm-roberta", AutoModel)]
)
def test_prompts_are_neither_chunked_nor_cached(tmp_path, model_type, maker):
    torch.manual_seed(0)
    model = maker.from_config(AutoConfig.for_model(model_type, **TINY | {"pad_token_id": 1})).eval()
    for name, weight in model.named_parameters():
        weight.data.normal_("LayerNorm.weight" in name, 0.2)
    model.save_pretrained(tmp_path)
    prompts = [random_ids(length, 0) for length in (200, 254, 1, 70, 200)]  # they all start alike
    expected = torch.stack([model.base_model(torch.tensor([ids]))[0][0, 0].detach() for ids in prompts])
    prompts[3] = {"prompt_embeds": model.get_input_embeddings()(torch.tensor(prompts[3]))}

    llm = start(tmp_path, max_num_batched_tokens=32)
    got = vectors_of(llm.embed(prompts, pooling_params=PoolingParams(normalize=False)))
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)
    assert metric(llm, "prefix_cache_hits") == 0
    with pytest.raises(InvalidRequestError, match="can embed but not generate"):
        llm.generate([5, 6])


@needs_network
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_encoders_give_sentence_transformers_vectors(name):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(name, device="cpu")
    llm = start(name, skip_tokenizer_init=False)
    torch.testing.assert_close(vectors_of(llm.embed(TEXTS)), torch.tensor(reference.encode(TEXTS)), atol=1e-5, rtol=0)
    reference.max_seq_length = 7
    got = vectors_of(llm.embed(TEXTS, pooling_params=PoolingParams(truncate_prompt_tokens=7)))
    torch.testing.assert_close(got, torch.tensor(reference.encode(TEXTS)), atol=1e-5, rtol=0)


def test_a_checkpoint_can_ask_for_lower_case(tmp_path, smol_tokenizer):
    AutoModel.from_config(AutoConfig.for_model("bert", **TINY | {"vocab_size": 49152})).save_pretrained(tmp_path)
    smol_tokenizer.save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    results = start(tmp_path, skip_tokenizer_init=False).embed(["The MILL", {"prompt": "THE Mill"}])
    assert [result.prompt_token_ids for result in results] == [smol_tokenizer.encode("the mill")] * 2
