"""A small program around `LLM` or `AsyncLLM`, whose memory `benches/entries.py` watches.

Each line in is a list of the API's requests, to be run at once. Each line out has their first
texts or a refusal, and with `AsyncLLM` the longest pause of another stream meanwhile.
"""

import json
import sys
import time
from typing import Any

import snugllm
from snugllm import SamplingParams
from snugllm.errors import RequestError


def read_call(line: str) -> tuple[list[Any], list[SamplingParams], dict[str, Any]]:
    prompts, params, options = [], [], {}
    for fields in json.loads(line):
        if keep := fields.pop("truncate_prompt_tokens", None):
            options["tokenization_kwargs"] = {"truncate_prompt_tokens": keep}
        if regex := fields.pop("guided_regex", None):
            fields["structured_outputs"] = {"regex": regex}
        if messages := fields.pop("messages", None):
            given = [messages]
        else:
            texts, salt = fields.pop("prompt"), fields.pop("cache_salt", None)
            texts = [texts] if isinstance(texts, str) else texts
            given = [{"prompt": text, "cache_salt": salt} for text in texts]
        prompts += given
        params += [SamplingParams(**fields)] * len(given)
    return prompts, params, options


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def offline(arguments: dict[str, Any]) -> None:
    llm = snugllm.LLM(**arguments)

    def texts(prompts: list[Any], params: list[SamplingParams], options: Any) -> list[str]:
        method = llm.chat if isinstance(prompts[0], list) else llm.generate
        return [each.outputs[0].text for each in method(prompts, params, use_tqdm=False, **options)]

    report()
    for line in sys.stdin:
        try:
            report(texts=texts(*read_call(line)))
        except RequestError as error:
            report(refusal=str(error))


async def streaming(arguments: dict[str, Any]) -> None:
    llm, longest = snugllm.AsyncLLM(**arguments), 0.0

    async def bystand() -> None:
        nonlocal longest
        while True:
            last = None
            async for _ in llm.generate("Hi", SamplingParams(max_tokens=30, ignore_eos=True)):
                longest = max(longest, time.monotonic() - (last or time.monotonic()))
                last = time.monotonic()

    async def text(prompt: Any, params: SamplingParams, options: Any) -> str:
        if isinstance(prompt, list):
            # `AsyncLLM.chat` cannot truncate.
            prompt = await asyncio.to_thread(
                llm.get_tokenizer().apply_chat_template, prompt, tokenize=False
            )
        async for output in llm.generate(prompt, params, **options):
            last = output.outputs[0].text
        return last

    async def texts(prompts: list[Any], params: list[SamplingParams], options: Any) -> list[str]:
        pairs = zip(prompts, params, strict=True)
        return await asyncio.gather(*(text(*pair, options) for pair in pairs))

    report()
    while line := await asyncio.to_thread(sys.stdin.readline):
        call, longest = read_call(line), 0.0
        other = asyncio.ensure_future(bystand())
        try:
            report(texts=await texts(*call), pause=longest)
        except RequestError as error:
            report(refusal=str(error), pause=longest)
        other.cancel()
        del call


if __name__ == "__main__":
    if sys.argv[1] == "LLM":
        offline(json.loads(sys.argv[2]))
    else:
        import asyncio

        asyncio.run(streaming(json.loads(sys.argv[2])))
