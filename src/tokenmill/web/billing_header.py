"""Claude Code starts its system prompt with a line that changes in each request, and would defeat the prefix cache."""

_START = "x-anthropic-billing-header:"


def without_billing_header(text: str) -> str:
    """Only the header's line goes, since a gateway may have joined the blocks into one text."""
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_START) else text
