"""`bench serve` with prompts from files."""

import json

import pytest
from mock_server import mock_server
from support import SMOL

from tokenmill.cli.main import main

EXCHANGES = [
    ("Name the three primary colours.", "Red, yellow and blue."),
    ("Où est le café ?\nMerci.", "Next to the mill."),
]
LINES = [
    {"prompt": "Name a fruit.", "output_tokens": 3, "category": "food"},
    {"turns": ["Où est le café ?", "Merci."], "output_tokens": "5", "category": "travel"},
    {"messages": [{"role": "user", "content": "00123"}], "output_tokens": 7, "category": "travel"},
]


def sharegpt(*conversations):
    records = [
        {"id": "a", "conversations": [{"from": "human", "value": turn} for turn in each]} for each in conversations
    ]
    return json.dumps(records, indent=1)


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with mock_server() as mock:
        yield mock


@pytest.fixture
def sent(server, tmp_path):
    def run(name, content, *flags, status=0):
        """Return each request's prompt and length."""
        server.bodies.clear()
        path = tmp_path / "qualitative.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = [f"--dataset-name={name}", f"--dataset-path={tmp_path if name == 'speed_bench' else path}"]
        assert main(["bench", "serve", f"--base-url={server.url}", "--max-concurrency=1", *dataset, *flags]) == status
        return [(body.get("prompt") or body["messages"][0]["content"], body["max_tokens"]) for body in server.bodies]

    return run


def test_sharegpt_sends_first_turns_of_ordinary_lengths(server, sent, smol_tokenizer):
    odd = [
        ["Only one turn here."],
        ["Hi", "A prompt of one token."],
        ["A reply of one token?", "Yes"],
        ["word " * 1100, "a b c d"],
    ]
    content = sharegpt(*odd, *EXCHANGES, ["Half of an emoji: \ud83d", "It is mended here."])
    flags = ["--model", SMOL, "--disable-shuffle", "--no-oversample"]
    exchanges = [*EXCHANGES, ("Half of an emoji: ?", "It is mended here.")]
    assert sent("sharegpt", content, *flags) == [
        (prompt, len(smol_tokenizer.encode(reply))) for prompt, reply in exchanges
    ]
    assert "ignore_eos" not in server.bodies[0]
    assert sent("sharegpt", content, *flags, "--sharegpt-output-len=2", "--ignore-eos")[0] == (
        "A reply of one token?",
        2,
    )
    assert server.bodies[0]["ignore_eos"]


def test_a_real_server_gets_a_sharegpt_file(quick_server, smol_tokenizer, tmp_path):
    """The server says where its tokenizer is."""
    (tmp_path / "chats.json").write_text(sharegpt(*EXCHANGES))
    flags = ["--dataset-name=sharegpt", f"--dataset-path={tmp_path}/chats.json", "--num-prompts=2", "--disable-shuffle"]
    flags += [
        "--ignore-eos",
        "--num-warmups=1",
        "--save-result",
        "--save-detailed",
        f"--result-filename={tmp_path}/out",
    ]
    assert main(["bench", "serve", f"--base-url={quick_server.url}", *flags]) == 0
    result = json.loads((tmp_path / "out").read_text())
    lengths = [tuple(len(smol_tokenizer.encode(turn)) for turn in exchange) for exchange in EXCHANGES]
    assert list(zip(result["input_lens"], result["output_lens"], strict=True)) == lengths


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_give_their_own_lengths_as_windows_saves_them(sent, encoding):
    content = (jsonl(LINES) + "\n").replace("\n", "\r\n").encode(encoding)
    flags = ["--skip-chat-template", "--disable-shuffle", "--num-prompts", "-1", "--custom-output-len", "-1"]
    assert sent("custom", content, *flags) == [("Name a fruit.", 3), ("Où est le café ?", 5), ("00123", 7)]


def test_the_chat_template_is_applied_once(sent, smol_tokenizer):
    messages = [{"role": "user", "content": "Name a fruit."}]
    prompt = smol_tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert sent("custom", jsonl(LINES[:1]), "--num-prompts=1", "--tokenizer", SMOL) == [(prompt, 256)]
    assert sent("custom", jsonl(LINES[:1]), "--num-prompts=1", "--backend=openai-chat") == [("Name a fruit.", 256)]


@pytest.mark.parametrize("name", ["spec", "speed"])
def test_a_category_is_repeated_to_fill_the_run(sent, capsys, name):
    flags = [
        f"--{name}-bench-category=travel",
        f"--{name}-bench-output-len=2",
        "--num-prompts=4",
        "--skip-chat-template",
    ]
    assert sorted(sent(f"{name}_bench", jsonl(LINES), *flags)) == [("00123", 2)] * 2 + [("Où est le café ?", 2)] * 2
    assert "only 2 usable prompts" in capsys.readouterr().err


def test_the_seed_chooses_the_prompts(sent):
    def choose(*flags):
        content = jsonl({"prompt": str(number)} for number in range(100))
        return sent("custom", content, "--skip-chat-template", "--num-prompts=3", "--output-len=1", *flags)

    assert choose() == choose("--seed=0") != choose("--seed=1")


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("sharegpt", jsonl(LINES), [], "is not a ShareGPT file"),
        ("sharegpt", '[{"conversations": [{"content": "a"}]}]', [], "missing required field `value`"),
        ("sharegpt", '[{"image": "a.png"}]', [], "has images"),
        ("sharegpt", "[]", [], "has no prompts"),
        ("sharegpt", sharegpt(*EXCHANGES), ["--model=/no/such/model"], "name it with --tokenizer"),
        ("sharegpt", sharegpt(["Hi", "Hello"]), ["--model", SMOL], "No conversation has"),
        ("custom", '{"prompt": "a"}\n{"text": "b"}', [], "Line 2 of"),
        ("custom", '{"prompt": "é"}'.encode("cp1252"), [], "Save it as UTF-8"),
        ("custom", '{"prompt": "a"}', ["--skip-chat-template", "--output-len=-1"], "output_tokens must be"),
        ("custom", "", ["--dataset-path=/no/such/file"], "cannot be read"),
        ("spec_bench", jsonl(LINES), ["--spec-bench-category=law"], "It has: food, travel."),
    ],
)
def test_mistakes_send_nothing(sent, capsys, name, content, flags, message):
    assert sent(name, content, *flags, status=1) == []
    assert message in capsys.readouterr().err
