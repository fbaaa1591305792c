"""Speech to text with Whisper: its prompt, its decoding rules, and the transcript's formats."""
