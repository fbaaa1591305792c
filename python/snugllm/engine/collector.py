"""Joins a request's deltas into the outputs that users see."""

from __future__ import annotations

import dataclasses
import time

from snugllm.engine.request import Delta, Request
from snugllm.outputs import CompletionOutput, RequestMetrics, RequestOutput
from snugllm.sampling_params import RequestOutputKind


class Collector:
    """Read it with only one of `output`, `take` and `news`."""

    __slots__ = ("_interval", "_kind", "_num_due", "_output", "_shared_ints", "error")

    def __init__(
        self,
        request_id: str,
        request: Request,
        shared_ints: dict[int, int] | None = None,
        arrival: tuple[float, float] | None = None,
    ) -> None:
        """Collectors with the same `shared_ints` hold a token in 8 bytes rather than 40."""
        self._shared_ints = shared = {} if shared_ints is None else shared_ints
        wants_logprobs = request.params.logprobs is not None
        self._output = RequestOutput(
            request_id,
            request.prompt,
            [shared.setdefault(each, each) for each in request.prompt_token_ids.tolist()],
            None,
            [
                CompletionOutput(index, "", [], *((0.0, []) if wants_logprobs else (None, None)))
                for index in range(request.params.n)
            ],
            finished=False,
            lora_request=request.adapter.request if request.adapter else None,
            metrics=RequestMetrics(*(arrival or (time.time(), time.monotonic()))),
        )
        self.error: Exception | None = None
        self._kind, self._interval = request.params.output_kind, request.params.stream_interval
        self._num_due = 0

    @property
    def finished(self) -> bool:
        return self._output.finished

    def add(self, delta: Delta) -> None:
        output = self._output
        output.finished = delta.finished
        if delta.error is not None:
            self.error = delta.error
            for each in output.outputs:
                if each.finish_reason is None:
                    each.finish_reason, each.stop_reason = delta.finish_reason, delta.stop_reason
            return
        completion = output.outputs[delta.index]
        self._num_due -= len(delta.token_ids)
        completion.text += delta.text
        completion.finish_reason, completion.stop_reason = delta.finish_reason, delta.stop_reason
        for token_id in delta.token_ids:
            completion.token_ids.append(self._shared_ints.setdefault(token_id, token_id))
        if delta.logprobs is not None and completion.logprobs is not None:
            completion.logprobs += delta.logprobs
            pairs = zip(delta.token_ids, delta.logprobs, strict=True)
            gained = sum(logprobs[token_id].logprob for token_id, logprobs in pairs)
            completion.cumulative_logprob = (completion.cumulative_logprob or 0.0) + gained
        if delta.prompt_logprobs is not None:
            output.prompt_logprobs = delta.prompt_logprobs
        output.num_cached_tokens = delta.num_cached_tokens
        if (metrics := output.metrics) is not None:
            metrics.scheduled_ts = delta.scheduled_time
            metrics.last_token_ts = time.monotonic()
            metrics.first_token_ts = metrics.first_token_ts or metrics.last_token_ts
            metrics.num_generation_tokens += len(delta.token_ids)

    def news(self) -> RequestOutput | None:
        """The next output of a stream, if the request's parameters make one due."""
        if not self.finished and (self._kind is RequestOutputKind.FINAL_ONLY or self._num_due > 0):
            return None
        self._num_due = self._interval
        return self.take() if self._kind is RequestOutputKind.DELTA else self.output()

    def output(self) -> RequestOutput:
        """Everything so far. Later deltas do not change it."""
        if self.finished:
            return self._output
        copies = [
            dataclasses.replace(
                each,
                token_ids=list(each.token_ids),
                logprobs=None if each.logprobs is None else list(each.logprobs),
            )
            for each in self._output.outputs
        ]
        return dataclasses.replace(self._output, outputs=copies)

    def take(self) -> RequestOutput:
        """What is new since the last call: only the completions that grew or ended."""
        output, news = self._output, []
        for each in output.outputs:
            if each.token_ids or each.finish_reason not in (None, _REPORTED):
                news.append(dataclasses.replace(each))
                each.text, each.token_ids = "", []
                each.logprobs = None if each.logprobs is None else []
                each.finish_reason = each.finish_reason and _REPORTED
        taken = dataclasses.replace(output, outputs=news)
        output.prompt_logprobs = None
        return taken


_REPORTED = "reported"
