"""A model's reply as reasoning, an answer and tool calls: the formats, read and enforced."""
