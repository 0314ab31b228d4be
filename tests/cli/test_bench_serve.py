import asyncio
import itertools
import json
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from mock_server import delta, event, mock_server, text, usage

from tokenmill import LLM
from tokenmill.cli.bench.figures import Selection, summarize
from tokenmill.cli.bench.saved_result import details, measurements
from tokenmill.cli.bench.stream import Reply
from tokenmill.cli.bench.workload import WORDS
from tokenmill.cli.main import main

CHAT = "--endpoint=/v1/chat/completions"
SMALL = ["--num-prompts=6", "--input-len=20", "--output-len=8"]


@pytest.fixture(autouse=True)
def no_api_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def server():
    with mock_server() as mock:
        yield mock


@pytest.fixture
def bench(server, tmp_path):
    def run(*flags, status=0):
        server.bodies.clear()
        path = tmp_path / "figures.json"
        assert main(["bench", "serve", f"--base-url={server.url}", *SMALL, *flags, f"--output-json={path}"]) == status
        return json.loads(path.read_text()) if path.exists() else None

    return run


@pytest.mark.parametrize("endpoint", [[], [CHAT]])
@pytest.mark.parametrize("tokens_per_chunk", [1, 4])
def test_counts_come_from_usage(server, bench, capsys, endpoint, tokens_per_chunk):
    server.tokens_per_chunk = tokens_per_chunk
    figures = bench(*endpoint)
    expected = {"model": "first", "num_completed": 6, "num_failed": 0, "first_error": None}
    expected |= {"num_input_tokens": 120, "num_output_tokens": 48, "tokens_per_chunk": tokens_per_chunk}
    assert expected.items() <= figures.items()
    assert 0 < figures["requests_per_s"] < figures["output_tokens_per_s"] < figures["total_tokens_per_s"]
    for name in ("time_to_first_token", "time_per_output_token", "inter_token_latency", "end_to_end_latency"):
        assert 0 <= figures[f"{name}_ms"] <= figures[f"{name}_p99_ms"]
    out, err = capsys.readouterr()
    assert [line.split()[0] for line in out.splitlines()] == [name for name in figures if name != "first_error"]
    assert not err
    sent = {"model": "first", "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    assert all(sent.items() <= body.items() and ("messages" in body) == bool(endpoint) for body in server.bodies)


@pytest.mark.parametrize(
    "reframe",
    [
        lambda data: [bytes([byte]) for byte in data],
        lambda data: [b": ping\r\n\r\n" + data.replace(b"\n", b"\r\n").replace(b"data: ", b"data:")],
    ],
)
def test_framing_does_not_matter(server, bench, reframe):
    server.reframe = reframe
    figures = bench(CHAT)
    assert (figures["num_output_tokens"], figures["tokens_per_chunk"]) == (48, 1)


@pytest.mark.parametrize(
    ("chunks", "num_tokens", "times"),
    [
        ([delta(role="assistant", content=""), delta(content="a"), delta("length", content="b")], 2, [1, 2]),
        ([delta(role="assistant"), delta(content=""), delta(reasoning="a")], 2, [1, 2]),
        ([delta(role="assistant", content="a"), delta(role="assistant", content="")], 2, [0, 1]),
        ([delta(role="assistant"), delta(content="a"), delta(content="b"), delta("length")], 2, [1, 2]),
        ([text(""), text("abc"), text("", "length")], 5, [0, 1, 2]),
    ],
)
def test_which_chunks_carry_tokens(chunks, num_tokens, times):
    reply = Reply(sent_at=0)
    for now, chunk in enumerate([*chunks, usage(3, num_tokens)]):
        reply.add_event(json.dumps(chunk).encode(), now)
    reply.add_event(b"[DONE]", 99)
    reply.close()
    assert reply.chunk_times == times


def test_figures_follow_their_definitions():
    replies = [Reply(1, [2, 4, 8], 10, 4), Reply(0, [3], 5, 1), Reply(0, [50], 9, 9, error="Lost.")]
    assert summarize(replies, run_s=10, selection=Selection()) == {
        "num_completed": 2,
        "num_failed": 1,
        "first_error": "Lost.",
        "num_input_tokens": 15,
        "num_output_tokens": 5,
        "run_s": 10,
        "requests_per_s": 0.2,
        "output_tokens_per_s": 0.5,
        "total_tokens_per_s": 2,
        "time_to_first_token_ms": 2000,
        "time_to_first_token_p99_ms": 2980,
        "time_per_output_token_ms": 2000,
        "time_per_output_token_p99_ms": 2000,
        "inter_token_latency_ms": 3000,
        "inter_token_latency_p99_ms": 3980,
        "end_to_end_latency_ms": 5000,
        "end_to_end_latency_p99_ms": 6960,
        "tokens_per_chunk": 1.25,
    }


def test_the_saved_figures_follow_their_definitions():
    replies = [Reply(1, [2, 4, 8], 10, 6, queued_s=3), Reply(0, [3], 5, 1), Reply(0, [50], 9, 9, error="Lost.")]
    selection = Selection(("e2el", "tpot"), (25, 99.5), limits_ms={"ttft": 3000, "tpot": 1000})
    assert measurements(replies, 10, selection) == {
        "duration": 10,
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 15,
        "total_output_tokens": 7,
        "request_throughput": 0.2,
        "request_goodput": 0.1,
        "output_throughput": 0.7,
        "total_token_throughput": 2.2,
        "max_output_tokens_per_s": 2,
        "max_concurrent_requests": 2,
        "rtfx": 0,
        "latencies": [7, 3, 0],
        "queue_times": [3, 0, 0],
        "mean_e2el_ms": 5000,
        "median_e2el_ms": 5000,
        "std_e2el_ms": 2000,
        "p25_e2el_ms": 4000,
        "p99.5_e2el_ms": 6980,
        "mean_tpot_ms": 1200,
        "median_tpot_ms": 1200,
        "std_tpot_ms": 0,
        "p25_tpot_ms": 1200,
        "p99.5_tpot_ms": 1200,
    }
    expected = {"output_lens": [6, 1, 0], "ttfts": [1, 3, 0], "itls": [[2, 4], [], []], "errors": ["", "", "Lost."]}
    assert expected.items() <= details(replies).items()


def test_a_result_is_saved_under_vllms_name_and_keys(bench, tmp_path):
    flags = ["--backend=vllm", "--model=org/mine", "--max-concurrency=2", f"--result-dir={tmp_path}/new"]
    flags += ["--percentile-metrics=ttft,e2el", "--metric-percentiles=50,90", "--goodput", "e2el:1e9"]
    figures = bench(*flags, "--save-result", "--metadata", "tp=2", "note=a=b")
    [path] = (tmp_path / "new").iterdir()
    result = json.loads(path.read_text())
    assert path.name == f"vllm-infqps-concurrency2-mine-{result['date']}.json"
    expected = {"backend": "vllm", "endpoint_type": "vllm", "label": None, "model_id": "org/mine", "num_prompts": 6}
    expected |= {"tokenizer_id": "org/mine", "request_rate": "inf", "burstiness": 1, "max_concurrency": 2}
    expected |= {"tp": "2", "note": "a=b", "completed": 6, "total_input_tokens": 120, "total_output_tokens": 48}
    assert expected.items() <= result.items()
    assert result["request_goodput"] == result["request_throughput"]
    assert round(result["p90_e2el_ms"], 3) == figures["end_to_end_latency_p90_ms"]
    assert not {"mean_itl_ms", "p99_ttft_ms", "ttfts"} & set(result) and "inter_token_latency_ms" not in figures


def test_results_are_appended_with_their_failures(server, bench, tmp_path):
    flags = ["--append-result", "--save-detailed", f"--result-filename={tmp_path}/all.json", "--max-concurrency=1"]
    bench(*flags, "--label=sound")
    server.faults = {1: web.Response(text="Later", status=500)}
    bench(*flags, "--label=faulty", status=1)
    sound, faulty = map(json.loads, (tmp_path / "all.json").read_text().splitlines())
    assert (sound["label"], sound["generated_texts"], sound["input_lens"]) == ("sound", ["ééééé"] * 6, [20] * 6)
    assert (faulty["failed"], faulty["errors"][:3]) == (1, ["", "HTTP 500: Later", ""])


def test_fields_and_headers_reach_the_server(server, bench):
    bench("--top-k=10", "--top-p=0.5", "--temperature=0.7", '--extra-body={"priority": 2}', "--header", "x-team=a=b")
    expected = {"top_k": 10, "top_p": 0.5, "temperature": 0.7, "priority": 2}
    assert all(expected.items() <= body.items() for body in server.bodies) and server.headers["x-team"] == "a=b"


def test_warm_ups_are_neither_counted_nor_cached_nor_traced(server, bench):
    assert bench("--num-warmups=2", "--profile")["num_completed"] == 6
    assert len({body["cache_salt"] for body in server.bodies[:2]}) == 2
    assert not any("cache_salt" in body for body in server.bodies[2:])
    assert server.profiling == [("start", 2), ("stop", 8)]


def test_a_server_that_is_starting_is_waited_for(server, bench):
    server.num_unready = 1
    assert bench("--ready-check-timeout-sec=100")["model"] == "first"


def test_prefixes_repeat(server, bench):
    bench("--dataset-name=prefix_repetition", "--prefix-repetition-num-prefixes=2", "--prefix-repetition-prefix-len=9")
    prompts = [body["prompt"].split() for body in server.bodies]
    assert len({tuple(prompt[:9]) for prompt in prompts}) == 2 and {len(prompt) for prompt in prompts} == {29}


def test_lengths_are_those_of_the_offline_bench(server, bench, tiny, monkeypatch):
    offline, generate = [], LLM.generate

    def record(llm, prompts, params, **options):
        offline[:] = [(len(prompt), each.max_tokens) for prompt, each in zip(prompts, params, strict=True)]
        return generate(llm, prompts, params, **options)

    monkeypatch.setattr(LLM, "generate", record)
    varied = ["--random-range-ratio=0.5", "--prefix-len=7"]
    engine = ["--dtype=float", "--kv-cache-memory-bytes=32M", "--num-iters=1"]
    assert main(["bench", "throughput", str(tiny.folder), *engine, *SMALL, *varied]) == 0
    assert len(set(offline)) > 1

    bench(*varied, "--max-concurrency=1", "--token-ids", "--vocab-size=50")
    assert [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies] == offline
    assert all(0 <= token < 50 for body in server.bodies for token in body["prompt"])
    assert len({tuple(body["prompt"][:7]) for body in server.bodies}) == 1
    assert len({tuple(body["prompt"][:8]) for body in server.bodies}) > 1

    bench(*varied, "--max-concurrency=1")
    assert [(len(body["prompt"].split()), body["max_tokens"]) for body in server.bodies] == offline
    assert all(set(body["prompt"].split()) <= set(WORDS) for body in server.bodies)


def test_prompts_repeat_only_with_a_seed(server, bench):
    def prompts(*flags):
        bench(*flags)
        return {body["prompt"] for body in server.bodies}

    assert not prompts() & prompts()
    assert prompts("--seed=0") == prompts("--seed=0") != prompts("--seed=1")


@pytest.mark.parametrize(("flags", "num_open"), [(["--num-prompts=12", "--max-concurrency=3"], 3), ([], 256)])
def test_concurrency_is_reached_and_kept(server, bench, flags, num_open):
    server.barrier = asyncio.Barrier(num_open)
    bench("--num-prompts=256", *flags)
    assert server.max_open == num_open


def test_a_rate_spreads_the_arrivals(bench, monkeypatch):
    waits_s, sleep = [], asyncio.sleep

    async def skip(delay_s):
        waits_s.extend([delay_s] if delay_s else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", skip)
    bench("--num-prompts=200", "--request-rate=0.0001")
    assert len(waits_s) == 199 and all(earlier < later for earlier, later in itertools.pairwise(waits_s))
    assert waits_s[-1] == pytest.approx(199 / 0.0001, rel=0.2)
    waits_s.clear()
    bench("--num-prompts=3", "--request-rate=0.0001", "--burstiness=inf")
    assert waits_s == pytest.approx([10_000, 20_000], rel=0.05)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (web.json_response({"error": {"message": "Too\nlong."}}, status=400), "HTTP 400: Too long."),
        (web.Response(text="Bad gateway", status=502), "HTTP 502: Bad gateway"),
        (web.json_response(text("a")), "Expected an event stream"),
        ([event(text("a")), event({"error": {"message": "It broke."}}), b"data: [DONE]\n\n"], "It broke."),
        ([event({"object": "error", "message": "It broke."})], "It broke."),
        ([event(text("a", "abort")), event(usage(1, 1))], "finish reason 'abort'"),
        ([event(text("a", "length")), b"data: [DONE]\n\n"], "no usage"),
        ([event(delta(role="assistant")), b"data: [DONE]\n\n"], "no tokens"),
        ([event(text("a"))], "ended before"),
        ([event(text("a")), None], "connection failed"),
        ([b"data: {nonsense\n\n"], "not a completion chunk"),
    ],
)
def test_a_failure_is_counted_and_named(server, bench, capsys, fault, cause):
    server.faults = {1: fault, 4: web.Response(text="Later", status=500)}
    figures = bench("--max-concurrency=1", status=1)
    assert (figures["num_completed"], figures["num_failed"], figures["num_output_tokens"]) == (4, 2, 32)
    assert cause in figures["first_error"]
    assert capsys.readouterr().err == f"tokenmill: error: 2 of 6 requests failed. The first: {figures['first_error']}\n"


def test_figures_without_samples_are_null(server, bench):
    assert bench("--output-len=1")["time_per_output_token_ms"] is None
    server.faults = {0: web.Response(status=503)}
    assert bench("--num-prompts=1", status=1)["time_to_first_token_ms"] is None


def test_short_replies_get_a_warning(server, bench, capsys):
    server.max_tokens = 5
    assert bench()["num_output_tokens"] == 30
    assert "Only 30 of 48 tokens" in capsys.readouterr().err


def test_ways_to_name_the_server_and_the_model(server, bench, capsys):
    assert main(["bench", "serve", "--host=127.0.0.1", f"--port={server.port}", *SMALL]) == 0
    assert bench(f"--base-url={server.url}/v1/", "second")["model"] == "second"
    assert bench("--model=some/folder", "--served-model-name=second")["model"] == "second"
    server.models = []
    bench("--model=mine", "--backend=vllm", "--dataset-name=random", "--ignore-eos", "--random-output-len=3")
    assert {(body["model"], body["max_tokens"]) for body in server.bodies} == {("mine", 3)}
    bench(status=1)
    assert "lists no model" in capsys.readouterr().err


def test_the_key_comes_from_the_flag_or_the_environment(server, bench, capsys, monkeypatch):
    server.api_key = "right"
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    bench(status=1)
    assert "--api-key" in capsys.readouterr().err and not server.bodies
    bench("--api-key=right")
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    bench()


def test_an_unreachable_server_gets_one_line(capsys):
    with socket.socket() as closed:  # bound, so that nobody else has the port, but not listening
        closed.bind(("127.0.0.1", 0))
        assert main(["bench", "serve", "mine", f"--base-url=http://127.0.0.1:{closed.getsockname()[1]}"]) == 1
    out, err = capsys.readouterr()
    assert not out and "cannot be reached" in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-concurrency=0"], "--max-concurrency must be"),
        (["--request-rate=0"], "--request-rate must be"),
        (["--request-rate=nan"], "--request-rate must be"),
        (["--endpoint=/v1/embeddings"], "--endpoint must be"),
        (["--token-ids", CHAT], "--token-ids needs"),
        (["--vocab-size=9"], "--vocab-size needs"),
        (["--base-url=127.0.0.1:{port}"], "--base-url must be"),
        (["--base-url=http://me:secret@127.0.0.1:{port}"], "--base-url takes no user"),
        (["--port={port}"], "either --base-url"),
        (["--api-key=two\nlines"], "line break"),
        (["one", "--model=two"], "Name one model"),
        (["--max-num-seqs=4"], "--max-num-seqs does not apply to bench serve"),
        (["--num-iters=2"], "--num-iters does not apply to bench serve"),
        (["--burstiness=0"], "--burstiness must be"),
        (["--top-p=nan"], "--top-p must be"),
        (["--extra-body=[1]"], "--extra-body must be"),
        (["--header=secret"], "--header must be"),
        (["--percentile-metrics=ttft,speed"], "--percentile-metrics must be"),
        (["--metric-percentiles=50,101"], "--metric-percentiles must be"),
        (["--goodput=ttft=5"], "--goodput must be"),
        (["--goodput=ttft:5ms"], "--goodput ttft must be"),
        (["--profile=mine.json"], "the server writes the trace"),
        (["--save-detailed"], "without --save-result"),
        (["--save-result", "--result-dir=/dev/null/results"], "folder cannot be made"),
        (["--save-result", "--result-filename=."], "cannot be written"),
        (["--dataset-name=hf"], "use custom"),
        (["--dataset-path=file.json"], "--dataset-path does not apply to --dataset-name random"),
        (["--dataset-name=sharegpt"], "--input-len does not apply to --dataset-name sharegpt"),
    ],
)
def test_mistakes_send_nothing(server, bench, capsys, flags, message):
    bench(*(flag.format(port=server.port) for flag in flags), status=1)
    assert message in capsys.readouterr().err and not server.bodies


def test_the_offline_bench_refuses_serving_flags(capsys):
    assert main(["bench", "throughput", "/no/such/model", "--request-rate=5"]) == 1
    assert "--request-rate does not apply to bench throughput" in capsys.readouterr().err


def test_help_imports_neither_torch_nor_aiohttp():
    arguments = [sys.executable, "-X", "importtime", "-m", "tokenmill", "bench", "serve", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--max-concurrency" in result.stdout and not {"torch", "aiohttp"} & imported
    assert result.stdout.index("--save-result") < result.stdout.index("--gpu-memory-utilization")
