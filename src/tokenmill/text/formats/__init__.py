"""Describes how models mark their reasoning and write their tool calls. Parsers and grammars follow from it."""
