"""A reply that always fits a pydantic model, because the server allows no token that would break its schema.

pip install openai
OPENAI_BASE_URL=http://127.0.0.1:8000/v1 OPENAI_API_KEY=none python examples/structured_output.py
"""

from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Review(BaseModel):
    sentiment: Literal["positive", "negative"]
    wants_refund: bool


with OpenAI() as client:
    response = client.responses.parse(
        model=client.models.list().data[0].id,
        instructions="Classify the review, as JSON with the keys sentiment and wants_refund.",
        input="The kettle leaks. I want my money back.",
        text_format=Review,
    )
print(response.output_parsed)
