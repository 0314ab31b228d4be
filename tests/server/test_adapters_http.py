"""Adapters and drafts on a real server."""

import shutil

import openai
import pytest
from prometheus_client import generate_latest
from servers import serving
from support import greedy, reference_greedy, reference_logits, save_lora, save_soft_prompt, start
from transformers import AutoModelForCausalLM

from tokenmill import LoRARequest
from tokenmill.server.intake import Intake
from tokenmill.server.metrics.engine import Metrics

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROMPT = [5, 6, 7] * 8


def test_adapters_are_models(wordy, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(wordy)
    first, second = (save_lora(tmp_path / str(seed), base, seed).get_base_model() for seed in range(2))
    soft = save_soft_prompt(tmp_path / "soft", base)
    flags = ["--lora-modules", f"first={tmp_path}/0", f'{{"name": "again", "path": "{tmp_path}/0"}}']
    flags += ["--prompt-adapters", f"soft={tmp_path}/soft", "--served-model-name", "base", "--max-model-len", "256"]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 2, "adaptive": false}']
    with serving(wordy, *flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def tokens(model):
            body = {"model": model, "prompt": PROMPT, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
            events = server.events("/v1/completions", body)
            assert {event["model"] for event in events} == {model}
            return [token for event in events for token in event["choices"][0]["token_ids"]]

        cards = [(card.id, card.parent) for card in client.models.list()]
        assert cards == [("base", None), ("first", "base"), ("again", "base"), ("soft", "base")]
        assert tokens("base") == reference_greedy(base, PROMPT, 8)
        assert tokens("first") == tokens("again") == reference_greedy(first, PROMPT, 8)
        assert tokens("soft")[0] == reference_logits(soft, PROMPT)[-1].argmax()
        echoed = client.completions.create(model="soft", prompt=[*b"abc"], echo=True, logprobs=0, max_tokens=2).choices[
            0
        ]
        assert "".join(echoed.logprobs.tokens) == echoed.text
        cut = client.completions.create(
            model="soft", prompt=PROMPT * 20, extra_body={"truncate_prompt_tokens": -1}, max_tokens=2
        )
        assert cut.usage.prompt_tokens == 254
        vectors = [client.embeddings.create(model=name, input="mill").data[0].embedding for name in ("base", "first")]
        assert vectors[0] != vectors[1]

        load = {"lora_name": "first", "lora_path": f"{tmp_path}/1"}
        assert "in use" in server.json("/v1/load_lora_adapter", load, 400)["error"]["message"]
        wrong = {"lora_name": "wrong", "lora_path": str(wordy)}
        assert "adapter_config.json" in server.json("/v1/load_lora_adapter", wrong, 400)["error"]["message"]
        assert server.request("/v1/unload_lora_adapter", load)[0] == 200
        server.json("/v1/unload_lora_adapter", load, 404)
        server.json("/v1/completions", {"model": "first", "prompt": PROMPT}, 404)
        assert server.request("/v1/load_lora_adapter", load)[0] == 200
        shutil.rmtree(tmp_path / "1")
        assert tokens("first") == reference_greedy(second, PROMPT, 8)

        client.completions.create(model="first", prompt=PROMPT, logit_bias={"9": 100})
        accepted = server.metric("spec_decode_num_accepted_tokens_total")
        assert 0 < accepted == server.metric("spec_decode_num_accepted_tokens_per_pos_total")
        assert server.metric("spec_decode_num_draft_tokens_total") == 2 * server.metric("spec_decode_num_drafts_total")
        assert server.metric("lora_requests_info", max_lora="4", running_lora_adapters="")


def test_loading_routes_are_off_by_default(quick_server):
    quick_server.json("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."}, 404)


def test_a_scrape_survives_a_request_that_ends_meanwhile(tiny, tmp_path):
    save_lora(tmp_path, tiny.model, 0)
    llm = start(tiny.folder, enable_lora=True)
    frontend = llm.frontend
    ending = []

    class Interrupting(LoRARequest):
        @property
        def name(self):
            frontend.abort(ending)  # as the thread that reads the engine's reports may, at any moment
            return self.lora_name

    adapter = Interrupting("mine", 1, tmp_path)
    frontend.submit([frontend.preparer.prepare(name, PROMPT, greedy(1), lora_request=adapter) for name in "ab"])
    ending.append("b")
    metrics = Metrics(frontend, Intake(frontend, max_queued=1), "tiny")
    assert b'waiting_lora_adapters="mine"' in generate_latest(metrics.registry)
