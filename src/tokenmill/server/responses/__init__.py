"""OpenAI's Responses protocol: its requests, tools and events, and the store of responses."""
