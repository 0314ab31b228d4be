"""Every line of a batch file gets one result, and a rerun never loses or repeats one."""

import json
from collections import Counter

from fuzzing import cases, damage_bytes, damage_value, showing
from support import VOCAB_SIZE, save_tiny
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tokenmill import ConfigError
from tokenmill.cli.main import main
from tokenmill.server.batch.files import Results, read_lines

FLAGS = ["--dtype=float32", "--num-gpu-blocks-override=128", "--max-model-len=64", "--engine-in-process"]
BODIES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2, "temperature": 0, "logprobs": 1, "stop": ["x"]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Grüß"}], "max_tokens": 2, "n": 2},
    "/v1/embeddings": {"input": ["Hi"], "encoding_format": "base64"},
}
FRAGMENTS = [
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"\0",
    b"\x0c",
    b"\xe2\x80\xa8",
    b'"',
    b"\\",
    b"[" * 3000,
    b"9" * 5000,
    b"\r",
]


def request(custom_id, url="/v1/completions"):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": BODIES[url]}


def strict_json(row):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON: {row}")

    return json.loads(row, parse_constant=refuse)


def test_damaged_lines_fail_alone(tmp_path):
    save_tiny(tmp_path, "llama")
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages }}").save_pretrained(tmp_path)
    rows, source, target = [json.dumps(request("good")).encode()], tmp_path / "in", tmp_path / "out"
    for number, rng in enumerate(cases(300)):
        line = request(number, rng.choice(list(BODIES)))
        forms = [damage_value(rng, line), damage_value(rng, damage_value(rng, line))]
        forms = [json.dumps(form).encode() for form in forms]
        rows.append(rng.choice([*forms, damage_bytes(rng, json.dumps(line).encode(), FRAGMENTS)]))
        rows += rows[:1] * (number % 50 == 0)
    misspelt = request("misspelt", "/v1/chat/completions") | {"body": {"messages": [{"role": "user", "text": "Hi"}]}}
    source.write_bytes(b"\n".join([b'{"a": 1,}', json.dumps(misspelt).encode(), *rows]))

    def run():
        assert main(["run-batch", str(tmp_path), "-i", str(source), "-o", str(target), *FLAGS]) == 0
        results = [strict_json(row) for row in target.read_bytes().splitlines()]
        assert sorted(each["id"] for each in results) == sorted(line.id for line in read_lines(source, str(tmp_path)))
        return results

    results = run()
    failures = [each["error"] for each in results if each["error"]]
    assert failures and all(each["code"] in (400, 404) and each["message"].startswith("Line ") for each in failures)
    first, second = (next(e["message"] for e in failures if e["message"].startswith(f"Line {n}:")) for n in (1, 2))
    assert "column" in first and "line 1" not in first and "a role and a content" in second
    texts = [each["response"]["body"]["choices"][0]["text"] for each in results if each["custom_id"] == "good"]
    assert texts == texts[:1] * rows.count(rows[0])
    answered = [each for each in results if not each["error"]]
    assert run()[: len(answered)] == answered


def test_a_damaged_output_file_is_resumed_or_left_alone(tmp_path):
    source, target, refused = tmp_path / "in", tmp_path / "out", Counter()
    source.write_text("".join(json.dumps(request(number)) + "\n" for number in range(3)))
    lines = read_lines(source, "m")
    results = [{"id": line.id, "response": {}, "error": None} for line in lines]
    results[1]["error"] = {"code": 400}
    whole = b"".join(json.dumps(each, separators=(",", ":")).encode() + b"\n" for each in results)

    def resume(data):
        target.write_bytes(data)
        with showing(data), Results(target, lines, overwrite=False) as kept:
            assert sorted(json.loads(row)["id"] for row in target.read_bytes().splitlines()) == sorted(kept.done)
            return kept.done

    for end in range(len(whole) + 1):  # wherever a kill cuts it
        assert resume(whole[:end]) == {lines[n].id for n in (0, 2) if whole.splitlines()[n] in whole[:end]}
    for rng in cases(300):
        changed = [*results, damage_value(rng, results[0])]
        data = rng.choice([damage_bytes(rng, whole, FRAGMENTS), "\n".join(map(json.dumps, changed)).encode()])
        try:
            resume(data)
            refused[False] += 1
        except ConfigError:
            assert target.read_bytes() == data
            refused[True] += 1
    assert refused[True] and refused[False]
