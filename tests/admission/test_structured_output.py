"""Grammars, checked by json, jsonschema and re."""

import json
import re
import threading

import jsonschema
import pydantic
import pytest
from support import greedy, save_tiny, start, tokens_of

from tokenmill import GuidedDecodingParams, InvalidRequestError, SamplingParams, StructuredOutputsParams
from tokenmill.engine import grammar

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "age": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["name", "age"],
    "additionalProperties": False,
}


class Pet(pydantic.BaseModel, extra="forbid"):
    is_cat: bool


@pytest.fixture(scope="module")
def babbler(tmp_path_factory, smol_tokenizer):
    """Random weights under a real tokenizer: whatever form its output has comes from the grammar."""
    tokenizer = type(smol_tokenizer).from_pretrained(smol_tokenizer.name_or_path)
    tokenizer.add_tokens(["<think>", "</think>"])
    folder = save_tiny(tmp_path_factory.mktemp("babbler"), "llama", vocab_size=len(tokenizer) + 11).folder
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llm(babbler):
    return start(babbler, skip_tokenizer_init=False, num_gpu_blocks_override=12, max_model_len=128)


def shaped(seed=0, **constraint):
    return SamplingParams(seed=seed, max_tokens=100, structured_outputs=StructuredOutputsParams(**constraint))


def test_every_kind_in_one_cramped_batch_with_free_requests(llm):
    compact = {"disable_any_whitespace": True}
    cases = [
        ({"json": SCHEMA, **compact}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
        ({"json": json.dumps(SCHEMA), **compact}, lambda text: json.loads(text).keys() == {"name", "age"}),
        ({"json": Pet, **compact}, Pet.model_validate_json),
        ({"regex": r"[0-9]{3}-[A-F]{30}"}, re.compile(r"\d{3}-[A-F]{30}").fullmatch),
        ({"choice": ["yes", 'a "b"', "🙂"]}, ["yes", 'a "b"', "🙂"].__contains__),
        ({"grammar": 'start: "(" ("a" | "b"){2,4} ")"'}, re.compile(r"\([ab]{2,4}\)").fullmatch),
        ({"grammar": 'root ::= "x" [0-9] ("+" [0-9])?'}, re.compile(r"x\d(\+\d)?").fullmatch),
    ]
    params = [shaped(seed, **constraint) for seed in range(3) for constraint, _ in cases]
    free = SamplingParams(seed=1, max_tokens=30)
    *results, unshaped = llm.generate(
        ["Tell me about it, and take your time over it:"] * (len(params) + 1), [*params, free]
    )
    for result, (_, check) in zip(results, cases * 3, strict=True):
        assert result.outputs[0].finish_reason == "stop"
        assert check(result.outputs[0].text)
    assert unshaped.outputs == llm.generate(unshaped.prompt, free)[0].outputs
    assert results[3].outputs == llm.generate(unshaped.prompt, params[3])[0].outputs


def test_the_old_name_with_samples_allowed_ids_and_a_processor(llm, smol_tokenizer):
    allowed = [*smol_tokenizer.convert_tokens_to_ids(["1", "2", "3", "a"]), smol_tokenizer.eos_token_id]

    def ban_three(output_ids, logits):
        logits[allowed[2]] = float("-inf")
        return logits

    options = {"allowed_token_ids": allowed, "logits_processors": [ban_three], "n": 4, "seed": 0}
    [result] = llm.generate(
        "Digits:", SamplingParams(guided_decoding=GuidedDecodingParams(regex="[0-9]{6}"), **options)
    )
    assert all(re.fullmatch("[12]{6}", output.text) for output in result.outputs)


def test_a_grammar_that_has_proved_slow_gives_the_same_tokens(llm, monkeypatch):
    params = [shaped(regex="[a-z ]{60}"), greedy(20)]
    expected = tokens_of(llm.generate(["Hi"] * 2, params))
    threads, next_mask = [], grammar.Guide._next_mask
    monkeypatch.setattr(grammar, "_SLOW_MASK_S", -1)
    monkeypatch.setattr(
        grammar.Guide, "_next_mask", lambda g: threads.append(threading.current_thread().name) or next_mask(g)
    )
    assert tokens_of(llm.generate(["Hi"] * 2, params)) == expected
    assert threads.count("tokenmill-engine") == 3 < len(threads) - 3


def test_others_finish_while_a_grammar_compiles(llm, monkeypatch):
    engine, release, make = llm.llm_engine, threading.Event(), grammar.Guides._make_matcher
    monkeypatch.setattr(grammar.Guides, "_make_matcher", lambda guides, text: release.wait() and make(guides, text))
    engine.add_request("slow", "Hi", shaped(choice=["late"]))
    try:
        assert len(tokens_of(llm.generate("Hi", greedy(5)))[0]) == 5
    finally:
        release.set()
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert outputs[-1].outputs[0].text == "late"


CHAIN = "start: a0\n" + "".join(f'a{n}: a{n + 1} "x"\n' for n in range(20000)) + 'a20000: "y"'


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "("}, "not valid"),
        ({"json": "{"}, "not valid"),
        ({"json": {"type": "list"}}, "not valid"),
        ({"grammar": "start: missing"}, "not valid"),
        ({"grammar": CHAIN}, "too deep"),  # it overflows llguidance's stack
        ({"regex": "a" * 2**20}, "at most 1048576 characters"),
        ({"choice": []}, "at least one string"),
        ({"regex": "a", "choice": ["a"]}, "exactly one of"),
    ],
    ids=range(8),
)
def test_bad_grammars_are_refused(llm, constraint, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate("Hi", shaped(**constraint))


def test_a_grammar_that_fails_in_the_engine_fails_alone(llm):
    bad, good = llm.generate(["Hi"] * 2, [shaped(grammar="start: <|no_such_token|>"), shaped(choice=["fine"])])
    assert "The grammar failed" in str(bad.error)
    assert good.outputs[0].text == "fine"


def test_the_grammar_applies_once_reasoning_ends(babbler):
    llm = start(babbler, skip_tokenizer_init=False, reasoning_parser="qwen3")
    opening, closing, word = llm.get_tokenizer().convert_tokens_to_ids(["<think>", "</think>", "h"])

    def run(prompt, script):
        def steer(output_ids, logits):
            if len(output_ids) < len(script):
                logits[script[len(output_ids)]] += 1000
            return logits

        params = shaped(choice=["done"])
        params.logits_processors, params.logit_bias = [steer], {opening: -100}
        return llm.generate(prompt, params)[0].outputs[0].text

    assert run("Go <think>\n", [word, word, closing]) == "hh</think>done"
    assert run("Go", [opening, word, closing]) == "<think>h</think>done"
    assert run("Go", [word]) == "done"
    assert run("Go <think></think>\n", [opening]) == "done"
