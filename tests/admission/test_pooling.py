"""LLM.embed against sentence-transformers and transformers."""

import asyncio
import json

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers import models as modules
from support import ENGINE, embed, greedy, metric, random_ids, reference_greedy, save_tiny, start, tokens_of

from tokenmill import AsyncEngineArgs, AsyncLLMEngine, InvalidRequestError, PoolingParams

TEXTS = ["A mill by the river. " * 9 + ending for ending in ("Dry.", "Wet, and turning.")] + ["Hello"]


def vectors_of(results):
    return torch.tensor([result.outputs.embedding for result in results])


@pytest.mark.parametrize("mode", ["mean", "cls", "max", "lasttoken"])
def test_sentence_transformers_files_are_followed(tmp_path, smol_tokenizer, mode):
    save_tiny(tmp_path / "base", "qwen3", vocab_size=len(smol_tokenizer))
    smol_tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()  # sentence-transformers would wrap each text in it
    extra = {"mean": [modules.Normalize()], "max": [modules.Dense(64, 24)]}.get(mode, [])
    stack = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(64, mode), *extra]
    reference = SentenceTransformer(modules=stack, device="cpu")
    reference.save(str(tmp_path / "model"))
    if mode == "cls":  # as releases before 5 wrote it
        old = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False, "word_embedding_dimension": 64}
        (tmp_path / "model/1_Pooling/config.json").write_text(json.dumps(old))

    llm = start(tmp_path / "model", skip_tokenizer_init=False, max_num_batched_tokens=20, runner="pooling")
    expected = reference.encode(TEXTS, batch_size=1, convert_to_tensor=True)
    torch.testing.assert_close(vectors_of(llm.embed(TEXTS * 2)), expected.repeat(2, 1), atol=1e-4, rtol=0)
    assert (metric(llm, "prefix_cache_hits") > 0) == (mode == "lasttoken")
    with pytest.raises(InvalidRequestError, match="no output layer"):
        llm.generate("Hello")


def test_a_generating_model_embeds_from_its_last_hidden_state(tiny, tiny_llm):
    prompts = [random_ids(256, 0), random_ids(1, 1), random_ids(70, 2)]
    states = torch.stack([tiny.model.model(torch.tensor([ids])).last_hidden_state[0, -1].detach() for ids in prompts])
    given = [*prompts[:2], {"prompt_embeds": embed(tiny.model, prompts[2])}]
    for params, expected in [
        (None, torch.nn.functional.normalize(states)),
        (PoolingParams(dimensions=10), torch.nn.functional.normalize(states[:, :10])),
        (PoolingParams(normalize=False), states),
    ]:
        torch.testing.assert_close(
            vectors_of(tiny_llm.embed(given, pooling_params=params)), expected, atol=1e-4, rtol=0
        )
    with pytest.raises(InvalidRequestError, match=r"dimensions must be an integer in \[1, 64\]"):
        tiny_llm.embed(prompts[1], pooling_params=PoolingParams(dimensions=65))


def test_embedding_and_generating_share_a_batch(tiny, tiny_llm):
    engine, prompt = AsyncLLMEngine(AsyncEngineArgs(tiny.folder, **ENGINE)), random_ids(40, 3)

    async def last(stream):
        return [output async for output in stream][-1]

    async def both():
        streams = engine.generate(prompt, greedy(30), "text"), engine.encode(prompt, PoolingParams(), "vector")
        return await asyncio.gather(*map(last, streams))

    text, vector = asyncio.run(both())
    assert tokens_of([text]) == [reference_greedy(tiny.model, prompt, 30)]
    torch.testing.assert_close(vectors_of([vector]), vectors_of(tiny_llm.embed(prompt)))
