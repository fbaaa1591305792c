"""OpenAI's routes, with vLLM's additions."""

from snugllm.server.api.openai import audio, chat, completions, protocol, tokens
from snugllm.server.api.route import Route

ROUTES = {
    "/v1/chat/completions": Route(protocol.ChatRequest, chat.chat, in_batches=True),
    "/v1/completions": Route(protocol.CompletionRequest, completions.complete, in_batches=True),
    "/tokenize": Route(protocol.TokenizeRequest, tokens.tokenize),
    "/detokenize": Route(protocol.DetokenizeRequest, tokens.detokenize),
    "/v1/audio/transcriptions": Route(audio.AudioRequest, audio.transcribe, is_form=True),
    "/v1/audio/translations": Route(audio.AudioRequest, audio.translate, is_form=True),
}
