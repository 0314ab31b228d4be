"""A message is <|start|>HEADER<|message|>TEXT<|end|>. Its header names a role, and perhaps a channel and a tool."""

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"  # in a header, before the type of the text
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"  # in place of END, it ends a reply with a tool call
RETURN = "<|return|>"  # likewise, with an answer

ENDS = (END, CALL, RETURN)
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)

ANALYSIS = "analysis"  # the channel of the reasoning
COMMENTARY = "commentary"  # of tool calls, and of the text that announces them
FINAL = "final"  # of the answer

ASSISTANT = "assistant"
RECIPIENT = " to="
FUNCTIONS = "functions."  # the namespace of a request's tools

# A prompt ends in the middle of a header, so a reply may open with any part of one.
HEADER_OPENINGS = (START, CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT.lstrip())
