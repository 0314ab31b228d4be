"""An agent of the OpenAI Agents SDK, with a tool and an output type. The server remembers the conversation.

pip install openai-agents
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/tool_agent.py
"""

import asyncio

from agents import Agent, OpenAIResponsesModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic import BaseModel


class Advice(BaseModel):
    city: str
    umbrella: bool


@function_tool
def forecast(city: str) -> str:
    """Look up the weather in a city."""
    return f"{city} has rain today and sun tomorrow."


async def main() -> None:
    set_tracing_disabled(True)  # or the SDK sends each run to OpenAI
    async with AsyncOpenAI() as client:
        models = await client.models.list()
        model = OpenAIResponsesModel(models.data[0].id, client)
        agent = Agent(name="Forecaster", model=model, tools=[forecast], output_type=Advice)
        today = await Runner.run(agent, "Do I need an umbrella in Oslo?", auto_previous_response_id=True)
        print(today.final_output)
        tomorrow = await Runner.run(agent, "And the day after?", previous_response_id=today.last_response_id)
        print(tomorrow.final_output)


if __name__ == "__main__":
    asyncio.run(main())
