"""The recipes in examples/, with the real OpenAI Agents SDK and pydantic-ai.

The two take seconds to import, so only the tests that need them do that.
"""

import asyncio
import os
import re
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
from actor import KEY
from openai.resources.responses import AsyncResponses
from reciter import CONTEXT

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTION = "Do I need an umbrella in Oslo?"


@pytest.fixture(autouse=True)
def _clients_reach_only_the_server(actor, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{actor.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # pydantic-ai sends nothing unless it is told to


@pytest.mark.parametrize("name", ["tool_agent.py", "pydantic_ai_agent.py"])
def test_an_agent_completes_its_loop_on_the_stored_conversation(name, capsys, monkeypatch):
    requests = []
    create = AsyncResponses.create

    def note_and_create(self, **fields):
        requests.append(fields)
        return create(self, **fields)

    monkeypatch.setattr(AsyncResponses, "create", note_and_create)
    runpy.run_path(f"{EXAMPLES}/{name}", run_name="__main__")
    assert capsys.readouterr().out.endswith("city='Oslo' umbrella=True\ncity='Oslo' umbrella=False\n")
    _, *later = requests
    assert len(later) == 2
    for request in later:
        assert request["previous_response_id"].startswith("resp_") and QUESTION not in str(request["input"])


def test_the_agents_sdk_streams_its_loop():
    import agents

    example = runpy.run_path(f"{EXAMPLES}/tool_agent.py")

    async def run():
        async with openai.AsyncOpenAI() as client:
            model = agents.OpenAIResponsesModel("actor", client)
            agent = agents.Agent("Forecaster", model=model, tools=[example["forecast"]], output_type=example["Advice"])
            result = agents.Runner.run_streamed(agent, QUESTION)
            steps = [event.name async for event in result.stream_events() if event.type == "run_item_stream_event"]
            return steps, result.final_output.umbrella

    assert asyncio.run(run()) == (["tool_called", "tool_output", "message_output_created"], True)


@pytest.mark.parametrize("protocol", ["chat", "messages"])
def test_pydantic_ai_completes_its_loop_in_the_other_protocols(actor, protocol):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    example = runpy.run_path(f"{EXAMPLES}/pydantic_ai_agent.py")

    async def run():
        async with openai.AsyncOpenAI() as chat, anthropic.AsyncAnthropic(base_url=actor.url, api_key=KEY) as messages:
            if protocol == "chat":
                model = OpenAIChatModel("actor", provider=OpenAIProvider(openai_client=chat))
            else:
                model = AnthropicModel("actor", provider=AnthropicProvider(anthropic_client=messages))
            agent = Agent(model, tools=[example["forecast"]], output_type=example["Advice"])
            return await agent.run(QUESTION, model_settings={"max_tokens": 200})

    assert asyncio.run(run()).output.model_dump() == {"city": "Oslo", "umbrella": True}


def test_the_agent_in_the_docs(capsys):
    page = (EXAMPLES.parent / "docs/agents.md").read_text()
    [code] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    with ThreadPoolExecutor(1) as thread:  # the SDK leaves an event loop behind on the thread that it runs on
        thread.submit(exec, code.replace("Qwen/Qwen3-8B", "actor"), {}).result()
    assert capsys.readouterr().out == '{"city":"Oslo","umbrella":true}\n'


def test_structured_output(capsys):
    runpy.run_path(f"{EXAMPLES}/structured_output.py")
    assert capsys.readouterr().out == "sentiment='negative' wants_refund=True\n"


@pytest.mark.parametrize(
    ("script", "program", "settings"),
    [
        ("claude_code.sh", "claude", ["ANTHROPIC_MODEL=actor", f"CLAUDE_CODE_MAX_CONTEXT_TOKENS={CONTEXT}"]),
        ("codex.sh", "codex", ["model=actor", f"model_context_window={CONTEXT}"]),
    ],
)
def test_a_coding_agent_is_told_the_servers_model(actor, tmp_path, script, program, settings):
    stand_in = tmp_path / program
    stand_in.write_text('#!/bin/sh\nenv\nprintf "%s\\n" "$@"\n')
    stand_in.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "URL": actor.url, "API_KEY": KEY}
    lines = subprocess.check_output([EXAMPLES / script, "two words"], env=env, text=True).splitlines()
    assert set(settings) <= set(lines) and lines[-1] == "two words"
