import hashlib
import json
import subprocess
import sys

import pytest
from servers import wait_until
from support import greedy, start

from tokenmill.cli.main import main
from tokenmill.server.batch.files import read_lines

FLAGS = ["--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", "512", "--engine-in-process"]


def line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read(path):
    return [json.loads(row) for row in path.read_text().split("\n")[:-1]]


@pytest.fixture
def run(wordy, tmp_path):
    return lambda *more: main(
        ["run-batch", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out", "--model", str(wordy), *FLAGS, *more]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_good_lines_are_answered_and_bad_lines_get_errors(wordy, tmp_path, run, encoding):
    messages = [{"role": "user", "content": "Grüß dich\u2028"}]
    lines = [
        line("chat", "/v1/chat/completions", messages=messages, max_tokens=4, temperature=0, stream=True),
        "",
        "{broken",
        line("vector", "/v1/embeddings", input="Hi"),
        line("wrong url", "/v1/images"),
        line("wrong field", prompt="Hi", top_p=7),
    ]
    (tmp_path / "in").write_text("\n".join(lines), encoding, newline="\r\n")
    assert run() == 0
    results = {result["custom_id"]: result for result in read(tmp_path / "out")}
    expected = start(wordy, skip_tokenizer_init=False, max_model_len=512).chat(messages, greedy(4))[0].outputs[0].text
    assert results["chat"]["response"]["body"]["choices"][0]["message"]["content"] == expected
    assert len(results["vector"]["response"]["body"]["data"][0]["embedding"]) == 64
    errors = {name: result["error"]["message"][:14] for name, result in results.items() if result["error"]}
    assert errors == {None: "Line 3: Each l", "wrong url": "Line 5: url mu", "wrong field": "Line 6: top_p "}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_depth_limit_holds_in_every_encoding(tmp_path, run, encoding):
    nested = json.loads("[" * 200 + "]" * 200)
    # In UTF-16, one byte of the prompt is that of a quote.
    (tmp_path / "in").write_text(line("deep", prompt="∀", max_tokens=1, ignored=nested), encoding)
    assert run() == 0
    [result] = read(tmp_path / "out")
    assert result["error"]["message"].startswith("Line 1: The JSON is nested more than 64 deep.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_do_not_depend_on_how_the_file_was_saved(tmp_path, encoding):
    content = '{"custom_id": "Grüß\u2028dich"}'
    (tmp_path / "in").write_text(f"{content}\n\n {content}\n", encoding, newline="\r\n")
    digest = hashlib.sha256(f"m\n{content}".encode()).hexdigest()[:32]
    assert [each.id for each in read_lines(tmp_path / "in", "m")] == [f"batch_req_{digest}_{n}" for n in (1, 2)]


def test_a_rerun_after_a_kill_resumes(wordy, tmp_path, run):
    (tmp_path / "in").write_text("".join(line(f"r{n}", prompt=f"Line {n}", max_tokens=30) + "\n" for n in range(150)))
    out, files = tmp_path / "out", ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    command = [
        sys.executable,
        "-m",
        "tokenmill.entrypoints.openai.run_batch",
        wordy,
        *files,
        *FLAGS,
        "--max-num-seqs=1",
    ]
    with subprocess.Popen(command) as first:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") >= 3)
        assert run() == 1  # the file is in use
        first.kill()
    before = read(out)
    out.write_bytes(out.read_bytes() + b'{"id":"batch_req_12')
    assert len(before) < 150 and run() == 0
    assert read(out)[: len(before)] == before
    assert sorted(result["custom_id"] for result in read(out)) == sorted(f"r{n}" for n in range(150))


def test_other_peoples_output_is_not_overwritten_unasked(tmp_path, run, capsys):
    (tmp_path / "in").write_text(line("a", prompt="Hi"))
    (tmp_path / "out").write_text("precious")
    assert run() == 1
    assert "--overwrite" in capsys.readouterr().err and (tmp_path / "out").read_text() == "precious"
    assert run("--overwrite") == 0
    assert [result["custom_id"] for result in read(tmp_path / "out")] == ["a"]


def test_a_stored_result_is_known_by_the_id_that_the_manual_describes(tmp_path):
    stored = '{"id":"batch_req_%s_1","custom_id":"a","response":{"status_code":200},"error":null}\n'
    stored %= hashlib.sha256(b'/no/model\n{"custom_id": "a"}').hexdigest()[:32]
    (tmp_path / "in").write_text(' {"custom_id": "a"}\n')
    (tmp_path / "out").write_text(stored)
    assert (
        main(["run-batch", "/no/model", "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out"]) == 0
    )  # nothing is left to run
    assert (tmp_path / "out").read_text() == stored


def test_a_full_disk_gets_one_message_and_loses_nothing(wordy, tmp_path, run):
    (tmp_path / "in").write_text("\n".join(line(str(index), prompt="Hi", max_tokens=1) for index in range(20)))
    command = [sys.executable, "-m", "tokenmill", "run-batch", wordy, "-i", tmp_path / "in", "-o", tmp_path / "out"]
    stopped = subprocess.run(["prlimit", "--fsize=3000", *command, *FLAGS], capture_output=True, text=True)
    assert (stopped.returncode, stopped.stderr.count("cannot be written")) == (1, 1), stopped.stderr
    assert "Traceback" not in stopped.stderr
    kept = read(tmp_path / "out")
    assert run() == 0
    results = read(tmp_path / "out")
    assert kept and results[: len(kept)] == kept and len(results) == 20
