"""All that knows about pixels and sound: fetching, decoding, processors, costs, transcription."""
