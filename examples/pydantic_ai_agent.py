"""An agent of pydantic-ai, with a tool and an output type. The server remembers the conversation.

pip install "pydantic-ai-slim[openai]"
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/pydantic_ai_agent.py
"""

import asyncio

from openai import AsyncOpenAI
from pydantic import BaseModel
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel, OpenAIResponsesModelSettings
from pydantic_ai.providers.openai import OpenAIProvider


class Advice(BaseModel):
    city: str
    umbrella: bool


def forecast(city: str) -> str:
    """Look up the weather in a city."""
    return f"{city} has rain today and sun tomorrow."


async def main() -> None:
    async with AsyncOpenAI() as client:
        models = await client.models.list()
        model = OpenAIResponsesModel(models.data[0].id, provider=OpenAIProvider(openai_client=client))
        settings = OpenAIResponsesModelSettings(openai_previous_response_id="auto")
        agent = Agent(model, tools=[forecast], output_type=Advice, model_settings=settings)
        today = await agent.run("Do I need an umbrella in Oslo?")
        print(today.output)
        tomorrow = await agent.run("And the day after?", message_history=today.all_messages())
        print(tomorrow.output)


if __name__ == "__main__":
    asyncio.run(main())
