"""Flags, YAML and Mooncake's file give settings that can be used, or a refusal. Nothing here starts or connects."""

import argparse
import copy
import dataclasses
import functools
import json
import re
from collections import Counter

import msgspec
import pytest
import uvicorn
import yaml
from fuzzing import ODD, cases, damage_bytes, damage_value, showing
from starlette.middleware.cors import CORSMiddleware

from tokenmill import ConfigError, EngineArgs, InvalidRequestError
from tokenmill.cli import parsing, serve, shared
from tokenmill.core.config import EngineConfig
from tokenmill.settings import flags
from tokenmill.settings.kv_transfer import read_kv_transfer
from tokenmill.settings.server import ServerArgs, named_adapters, settle
from tokenmill.settings.translate import translate
from tokenmill.web.guard import Guard

FIELDS = [field for kind in (EngineArgs, ServerArgs) for field in dataclasses.fields(kind)]
USED = [field.name for field in FIELDS if "help" in field.metadata]
WORDS = ["0", "1", "2", "-1", "010", "0.5", "1e3", "4K", "1.5k", "nan", "-inf", "9" * 30, "9" * 5000, "²", "٣", "", " "]
WORDS += [
    "auto",
    "true",
    "no",
    "null",
    "warn",
    "a=b",
    "a..b",
    "x" * 300,
    "é",
    "\udcff",
    "1:30",
    "2024-01-02",
    "{",
    "[1]",
]
PEERS = {"peers": ["127.0.0.1:1"], "timeout": 1, "mooncake_protocol": "tcp", "device_name": "a"}
OBJECTS = {
    "kv_transfer_config": {
        "kv_connector": "MooncakeConnector", "kv_role": "kv_both", "kv_ip": "127.0.0.1", "kv_port": 1,
        "kv_buffer_size": 1e6, "kv_connector_extra_config": PEERS,
    },
    "speculative_config": {"method": "ngram", "model": "a", "revision": "b", "num_speculative_tokens": 2},
    "structured_outputs_config": {"reasoning_parser": "qwen3", "disable_any_whitespace": True},
    "hf_overrides": {"rope_theta": 1e16, "layer_types": ["a"], "rope_scaling": {"factor": 2}},
    "default_chat_template_kwargs": {"enable_thinking": False},
    "kv_events_config": {
        "enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://127.0.0.1:1", "topic": "a", "hwm": 5,
        "replay_endpoint": "ipc://a", "buffer_steps": 5,
    },
    "profiler_config": {
        "profiler": "torch", "torch_profiler_dir": "~/a", "torch_profiler_activities": ["CPU"], "max_iterations": 2,
    },
    "custom_histogram_buckets": {"request_latency": [0.5, 2]},
    "lora_modules": {"name": "a", "path": "b"},
    **{f"allowed_{name}": ["a", "b"] for name in ("origins", "methods", "headers")},
}  # fmt: skip
MOONCAKE = {
    "prefill_url": "127.0.0.1:13003", "decode_url": "127.0.0.2:13103", "metadata_server": "127.0.0.1:2379",
    "metadata_backend": "etcd", "protocol": "rdma", "device_name": "erdma_0",
}  # fmt: skip
HOSTS = [*ODD, "a..b:1", "x" * 300 + ":1", "a\0:1", "\udcff:1", "[::1]:1", "[]:1", "a:" + "9" * 5000, "a b:1", "a:²"]
YAML = [b"!!int ", b"!!bool ", b"!!timestamp ", b"!!binary ", b"!!set ", b"&a ", b"*a", b"<<: ", b"? ", b"- ", b": "]
YAML += [
    b"\n---\n",
    b"\t",
    b"[" * 2000,
    b"{",
    b'"',
    b'"\\ud800"',
    b'"\\0"',
    b'"\\UFFFFFFFF"',
    b"\n1: 2\n",
    b"~",
    b"\xff",
]


@functools.cache
def _parser():
    serve.add_arguments(parser := argparse.ArgumentParser(usage="serve"))
    return parser


def parse(*argv):
    parser = argparse.ArgumentParser(usage="serve", add_help=False, allow_abbrev=False)
    for action in _parser()._actions:  # several times quicker than making them again
        parser._add_action(copy.copy(action))
    parser.set_defaults(**_parser()._defaults)
    return parsing.parse(parser, list(map(str, argv)))


def assert_usable(transfer):
    """The socket module raises something other than OSError for a host that fails here."""
    for host, _ in filter(None, [transfer.listens_at, *transfer.peers] if transfer else []):
        assert b"\0" not in host.encode("idna")


def settings(*argv):
    """Return the settings that `serve` would start with, or None for a refusal."""
    with showing(argv):
        try:
            args = parse(*argv)
            engine, server = shared.engine_args(args), settle(flags.read_flags(ServerArgs, args))
            config = translate(engine)
            named_adapters(engine.lora_modules, server.prompt_adapters)
        except (ConfigError, InvalidRequestError, SystemExit):
            return None
        # What happens to them later, when a mistake would be a traceback.
        msgspec.msgpack.decode(msgspec.msgpack.encode(config.engine), type=EngineConfig)
        assert_usable(config.engine.kv_transfer)
        assert b"\0" not in (server.host or "").encode("idna")
        assert server.uvicorn_log_level.lower() in uvicorn.config.LOG_LEVELS
        assert isinstance(server.default_chat_template_kwargs or {}, dict)
        CORSMiddleware(Guard(None, server), server.allowed_origins, server.allowed_methods, server.allowed_headers)
        return repr((config, server, engine.served_model_name))


def spell(rng, name):
    return rng.choice([name, name.replace("_", "-"), name.replace("_", "-", 1)])


def draw_value(rng, name):
    if name in OBJECTS and rng.random() < 0.9:
        return OBJECTS[name] if rng.random() < 0.2 else damage_value(rng, OBJECTS[name], HOSTS)
    return rng.choice(WORDS)


def draw_name(rng):
    return rng.choice(rng.choice([USED, USED, list(OBJECTS), [field.name for field in FIELDS]]))


def test_command_lines():
    refused = Counter()
    for rng in cases(300):
        argv = []
        for _ in range(rng.randint(1, 2)):
            flag = "--" + spell(rng, name := draw_name(rng))
            text = value if isinstance(value := draw_value(rng, name), str) else json.dumps(value)
            keys = rng.choice([".a", ".model", ".a.b", ".", ".a" * 2000])
            stray = rng.choice(
                ["--", "-", "-O", "-O3", "-cc.a", "-tp", "-q=", "--config", "--=", "--.", f"--no-{name}"]
            )
            forms = [[flag, text], [f"{flag}={text}"], [flag], [flag + keys, text], [flag + keys], [stray]]
            argv += rng.choices(forms, [6, 6, 2, 2, 1, 1])[0]
        refused[settings("m", *argv) is None] += 1
    assert refused[True] and refused[False]


def test_yaml_means_what_the_command_line_means(tmp_path):
    path, refused = tmp_path / "c.yaml", Counter()
    for rng in cases(150):
        value = draw_value(rng, name := draw_name(rng))
        if _parser()._option_string_actions[f"--{name}"].nargs == 0:
            word = rng.choice(["true", "True", "yes", "on", "'true'", "false", "FALSE", "no", "off"])
            argv = [f"--{name}" if word[:2].lower() in ("tr", "ye", "on", "'t") else f"--no-{name}"]
        elif isinstance(value, str):
            is_bare = value.isascii() and value.strip() and value.isprintable() and value[0] not in "{[n"
            word, argv = value if is_bare and value != "[::1]:1" else json.dumps(value), [f"--{name}={value}"]
        elif isinstance(value, dict) and not re.search("NaN|Infinity", word := json.dumps(value)):
            argv = [f"--{name}={word}"]
        else:
            continue
        if name not in ("model", "lora_modules"):  # the file's model gives way, and its adapters' names are all text
            path.write_text(text := f"{spell(rng, name)}: {word}\n")
            with showing(text):
                outcome = settings("m", "--config", path)
                assert outcome == settings("m", *argv)
            refused[outcome is None] += 1
    assert refused[True] and refused[False]


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("hf-overrides: {a: 1e6, b: 010, c: 1:30}", "hf_overrides", {"a": 1e6, "b": 10, "c": "1:30"}),
        ("hf-overrides: {a: '1', b: no}", "hf_overrides", {"a": "1", "b": False}),
        ("hf-overrides:\n  day: 2024-01-02\n  none:", "hf_overrides", {"day": "2024-01-02", "none": None}),
        ("seed: 010", "seed", 10),
        ("api-key: null", "api_key", ["null"]),
        ("lora-modules:\n  - {name: 3.10, path: p}", "lora_modules", ['{"name": "3.10", "path": "p"}']),
        ("limit-mm-per-prompt: {image: 0}", "limit_mm_per_prompt", '{"image": 0}'),
        ("no-enable-prefix-caching: yes", "enable_prefix_caching", False),
        ("---\n# nothing yet", "port", 8000),
    ],
)
def test_yaml_values(tmp_path, text, name, expected):
    (tmp_path / "c.yaml").write_text(text)
    assert getattr(parse("--config", tmp_path / "c.yaml"), name) == expected


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--uvicorn-log-level", "warn"], "uvicorn_log_level must be debug"),
        (["--allowed-methods", "[1]"], "allowed_methods must be a list of strings"),
        (["--default-chat-template-kwargs", "[1]"], "must be a JSON object"),
        (["--host", "a..b"], "host must be a host's name"),
        (["--api-key", "\udcff"], "api_key is not UTF-8"),
        (["--hf-overrides.a", "9" * 30], "hf_overrides .* beyond 64 bits"),
    ],
)
def test_mistakes_are_named(argv, message):
    with pytest.raises(ConfigError, match=message):
        settle(flags.read_flags(ServerArgs, parse(*argv)))


def test_dotted_keys_need_a_value(capsys):
    assert parse("--limit-mm-per-prompt.image", "0").limit_mm_per_prompt == {"image": 0}
    assert settings("m", "--hf-overrides.a") is None and "needs keys and a value" in capsys.readouterr().err


def test_damaged_yaml(tmp_path):
    path, refused = tmp_path / "c.yaml", Counter()
    for rng in cases(200):
        content = {"model": "m", "port": 1, "enforce-eager": True, "api-key": ["k"]}
        content |= dict(rng.sample(sorted(OBJECTS.items()), 1))
        if is_sound := rng.random() < 0.4:
            content = damage_value(rng, content)
        data = yaml.safe_dump(content, default_flow_style=rng.choice([False, None])).encode()
        if not is_sound:
            at = rng.choice([at + 2 for at in range(len(data)) if data.startswith(b": ", at)])
            data = rng.choice([damage_bytes(rng, data, YAML), data[:at] + rng.choice(YAML) + data[at:]])
        path.write_bytes(data)
        with showing(data):
            refused[settings("--config", path) is None] += 1
    assert refused[True] and refused[False]


@pytest.fixture
def read_mooncake(tmp_path, monkeypatch):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path := tmp_path / "mooncake.json"))

    def read(content, role="kv_consumer"):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return read_kv_transfer({"kv_connector": "MooncakeConnector", "kv_role": role})

    return read


def test_damaged_mooncake_files(read_mooncake):
    refused = Counter()
    for rng in cases(500):
        content = rng.choice([damage_value(rng, MOONCAKE, HOSTS), damage_bytes(rng, json.dumps(MOONCAKE).encode())])
        with showing(content):
            try:
                transfer = read_mooncake(content, rng.choice(["kv_producer", "kv_consumer"]))
            except (ConfigError, InvalidRequestError):
                refused[True] += 1
                continue
            refused[False] += 1
            assert_usable(transfer)
            *texts, uses_gpu = msgspec.structs.astuple(transfer.mooncake)
            assert all(text.isprintable() for text in texts) and uses_gpu is None
            assert transfer.mooncake.metadata.partition("://")[0] in ("etcd", "P2PHANDSHAKE")
    assert refused[True] and refused[False]


def test_mooncakes_file_names_what_it_cannot_use(read_mooncake, caplog):
    transfer = read_mooncake(MOONCAKE | {"prefill_url": " [::1]:7\n", "Metadata_Backend": "Redis", "devicename": "a"})
    assert (transfer.peers, transfer.mooncake.metadata) == ((("::1", 7),), "redis://127.0.0.1:2379")
    assert "Did you mean device_name?" in caplog.text
    for change, message in [({"metadata_backend": "etcd."}, "etcd, redis or http"), ({"device_name": ["a"]}, "text")]:
        with pytest.raises(InvalidRequestError, match=message):
            read_mooncake(MOONCAKE | change)
