"""SmolLM2-135M-Instruct against transformers."""

import pytest
from support import SMOL, embed, greedy, metric, reference_greedy, start, tokens_of

from tokenmill import SamplingParams

SHARED = "The mill stood by the river for three hundred years, and in that time it ground the grain of nine villages. "
TEXTS = [
    "The capital of France is",
    "def fibonacci(n):",
    SHARED * 2 + "One winter",
    SHARED * 2 + "The miller's daughter",
    SHARED * 3,
    "1, 2, 3,",
]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def expected(smol, smol_tokenizer):
    return [reference_greedy(smol, smol_tokenizer.encode(text), 24) for text in TEXTS]


def test_greedy_tokens_and_text_alone(smol_llm, smol_tokenizer, expected):
    for text, tokens in zip(TEXTS, expected, strict=True):
        [result] = smol_llm.generate(text, greedy(24))
        assert (result.prompt, result.prompt_token_ids) == (text, smol_tokenizer.encode(text))
        assert result.outputs[0].token_ids == tokens
        assert result.outputs[0].text == smol_tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_mixed_batch_with_chunks_cache_hits_and_preemption(smol, smol_tokenizer, expected):
    llm = start(
        SMOL, skip_tokenizer_init=False, num_gpu_blocks_override=12, max_model_len=128, max_num_batched_tokens=19
    )
    all_ids = [smol_tokenizer.encode(text) for text in TEXTS]
    prompts = [*TEXTS, *({"prompt_token_ids": ids} for ids in all_ids)]
    prompts += [{"prompt_embeds": embed(smol, ids)} for ids in all_ids]
    order = [index + form * len(TEXTS) for index in range(len(TEXTS)) for form in range(3)]
    results = llm.generate([prompts[index] for index in order], greedy(24))
    assert tokens_of(results) == [expected[index % len(TEXTS)] for index in order]
    assert metric(llm, "num_preemptions") > 0
    assert metric(llm, "prefix_cache_hits") > 0


def test_chat_ends_where_transformers_ends(smol_llm, smol, smol_tokenizer):
    ids = smol_tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    tokens = reference_greedy(smol, ids, 80, eos_token_id=smol_tokenizer.eos_token_id)
    in_parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    for result in smol_llm.chat([QUESTION, in_parts], SamplingParams(temperature=0, max_tokens=80)):
        output = result.outputs[0]
        assert result.prompt_token_ids == ids
        assert (output.token_ids, output.finish_reason, output.stop_reason) == (tokens, "stop", None)
        assert output.text == smol_tokenizer.decode(tokens[:-1])


def test_the_default_engine_answers_from_text_and_from_embeddings(smol, smol_tokenizer):
    """Every default but the cache's size: on a GPU, that is bfloat16, graphs and a child process."""
    from tokenmill import LLM

    llm, params = LLM(SMOL, kv_cache_memory_bytes="256M"), SamplingParams(temperature=0, max_tokens=7)
    [from_text] = llm.chat(QUESTION, params)
    [from_embeds] = llm.generate({"prompt_embeds": embed(smol, from_text.prompt_token_ids)}, params)
    assert from_text.outputs[0].text == from_embeds.outputs[0].text == "The capital of France is Paris."


def test_chat_options(smol_llm, tmp_path):
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    [result] = smol_llm.chat(begun, greedy(1), add_generation_prompt=False, continue_final_message=True)
    assert result.prompt.endswith("assistant\nIt is")
    (tmp_path / "t.jinja").write_text(
        "{{ mood }}\n{{ tools[0].name }} {{ messages[0].content }}", "utf-8-sig", newline="\r\n"
    )
    options = {"tools": [{"name": "atlas"}], "chat_template_kwargs": {"mood": "calm"}}
    [result] = smol_llm.chat(
        [{"role": "user", "content": "{{ 7 * 7 }}"}], greedy(1), chat_template=tmp_path / "t.jinja", **options
    )
    assert result.prompt == "calm\natlas {{ 7 * 7 }}"
    for messages in ([], "hello", [{"content": "hi"}], [{"role": "user", "content": [{"type": "image_url"}]}]):
        with pytest.raises(ValueError, match="messages must be"):
            smol_llm.chat(messages)


def test_stop_strings_and_stop_tokens(smol_llm, smol_tokenizer):
    def run(**options):
        output = smol_llm.generate("1, 2, 3,", greedy(12, **options))[0].outputs[0]
        return output.text, len(output.token_ids), output.finish_reason, output.stop_reason

    six = smol_tokenizer.convert_tokens_to_ids("6")
    assert run() == (" 4, 5, 6, 7,", 12, "length", None)
    assert run(stop=", 6") == (" 4, 5", 8, "stop", ", 6")
    assert run(stop=["3", ", 6"], include_stop_str_in_output=True) == (" 4, 5, 6", 8, "stop", ", 6")
    assert run(stop=",", min_tokens=4) == (" 4, 5", 6, "stop", ",")
    assert run(stop="7, 8") == run()
    assert run(stop_token_ids=[six]) == (" 4, 5, ", 8, "stop", six)
    assert run(stop_token_ids=[six], include_stop_str_in_output=True) == (" 4, 5, 6", 8, "stop", six)
    assert run(detokenize=False) == ("", 12, "length", None)


def test_bad_words_match_transformers(smol_llm, smol, smol_tokenizer):
    words, ids = ["Paris", "the capital"], smol_tokenizer.encode(TEXTS[0])
    banned = [smol_tokenizer.encode(space + word) for word in words for space in ("", " ")]
    [result] = smol_llm.generate(TEXTS[0], greedy(16, bad_words=words, logprobs=1))
    assert result.outputs[0].token_ids == reference_greedy(smol, ids, 16, bad_words_ids=banned)
    assert [each.decoded_token for each in result.outputs[0].logprobs[0].values() if each.rank == 1] == [" Paris"]


def test_templates_get_parts_and_parsed_arguments_if_they_want_them(smol_llm):
    template = "{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}"
    template = "{% set message = messages[0] %}" + template.replace("messages[0]", "message")
    template += "{{ message.tool_calls[0].function.arguments.city }}"
    message = {"role": "assistant", "content": "hello", "tool_calls": [{"function": {"arguments": '{"city": "Oslo"}'}}]}
    assert smol_llm.chat([message], greedy(1), chat_template=template)[0].prompt == "<hello>Oslo"
