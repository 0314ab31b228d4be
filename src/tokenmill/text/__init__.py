"""All that deals with text: tokens, the prompts of chats, grammars, and the parsing of replies."""
