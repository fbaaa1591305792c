"""From what a user writes to tokens, and from tokens back to text, tool calls and grammars."""
