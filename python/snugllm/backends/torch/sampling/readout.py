"""Turns one step's hidden states into tokens and logprobs, a slice of rows at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from snugllm.arrays import Array
from snugllm.backends.interface import Step, StepResult, TokenLogprobs
from snugllm.backends.torch.devices import Device
from snugllm.backends.torch.footprint import SAMPLER_ROWS
from snugllm.backends.torch.ops import collectives
from snugllm.backends.torch.sampling import sampler
from snugllm.backends.torch.sampling.history import History, sampling_arrays


class Readout:
    """Made before the step's upload, launched after its decoder, and read once it has finished.

    `histories` is None on every rank but the first. Those ranks take part in the head, and are
    sent the tokens, which the next step may need as inputs.
    """

    def __init__(
        self,
        step: Step,
        histories: Sequence[History] | None,
        vocab_size: int,
        logits_rows: int,
        device: Device,
    ) -> None:
        self._device = device
        self._logits_rows = logits_rows
        self._histories = histories
        self._scoring = step.scoring
        self._num_samples = len(step.batch.sample_rows)
        sequences, inputs = step.batch.sample_sequences, step.batch.token_ids
        repeats = (at for at in range(1, len(sequences)) if sequences[at - 1] == sequences[at])
        self._drafts = {at: inputs[step.batch.sample_rows[at]] for at in repeats}
        self._slices: dict[int, dict[str, Array]] = {}
        # Output rows, how many logprobs each wants, and the copies on their way to the host.
        self._reports: list[tuple[Sequence[int], Sequence[int], list[Tensor]]] = []
        self._tokens: Tensor | None = None
        self._wait: Callable[[], None] = lambda: None
        self._result: StepResult | None = None
        self.before: Readout | None = None
        """The step before this one, which is read first so that histories stay in order."""
        self.arrays: dict[str, Array] = {}
        """To be uploaded with the step."""
        if histories is None:
            return
        if step.scoring:
            self.arrays["score_targets"] = step.scoring.targets
        for _, slices in self._spans(self._num_samples):
            for rows in slices:
                masks = {i - rows.start: step.token_masks[i] for i in rows if i in step.token_masks}
                arrays = sampling_arrays(histories[rows.start : rows.stop], masks, vocab_size)
                self._slices[rows.start] = arrays
                self.arrays.update({f"{rows.start}.{name}": each for name, each in arrays.items()})
                if asking := self._asking(rows):
                    self.arrays[f"{rows.start}.asking"] = np.array(list(asking)) - rows.start
                    lists = [histories[row].settings.logprob_token_ids for row in asking]
                    if width := max(map(len, lists)):
                        padded = [[0] * (width - len(each)) + list(each) for each in lists]
                        self.arrays[f"{rows.start}.listed"] = np.array(padded, np.int32)

    def launch(
        self,
        hidden: Tensor,
        head: Callable[[Tensor], Tensor],
        uploaded: Mapping[str, Tensor],
        previous: Tensor,
        sharded: bool,
    ) -> Tensor:
        """Returns the tokens, on the device. `hidden` has the sampled rows, then the scored."""
        num_samples = self._num_samples
        tokens = self._device.empty((num_samples,), torch.int32)
        for rows, logits in self._logits(hidden, head, num_samples):
            on_host = self._slices[rows.start]
            given = {name: uploaded[f"{rows.start}.{name}"] for name in on_host}
            chosen = sampler.sample(logits, given, on_host, previous, self._device.runs_triton)
            tokens.narrow(0, rows.start, len(rows)).copy_(chosen)
            if asking := self._asking(rows):
                picked = uploaded[f"{rows.start}.asking"]
                logits, chosen = logits.index_select(0, picked), chosen.index_select(0, picked)
                listed = uploaded.get(f"{rows.start}.listed")
                self._report(list(asking), list(asking.values()), logits, chosen, listed)
            del logits
        if sharded and num_samples:
            collectives.share_from_first_rank(tokens)
        if scoring := self._scoring:
            scored = hidden.narrow(0, num_samples, len(scoring.rows))
            for rows, logits in self._logits(scored, head, len(scoring.rows)):
                targets = uploaded["score_targets"].narrow(0, rows.start, len(rows))
                counts = scoring.num_logprobs[rows.start : rows.stop].tolist()
                self._report([num_samples + row for row in rows], counts, logits, targets)
                del logits
        self._tokens = self._device.download(tokens)
        self._wait = self._device.mark()
        for index, history in enumerate(self._histories or ()):
            history.expect(index)
        return tokens

    def result(self) -> StepResult:
        """Waits for the step. The first call adds its tokens to their histories."""
        if self._result is None:
            self.read_before()
            self._wait()
            assert self._tokens is not None
            tokens = self._tokens.tolist()
            for row, draft in self._drafts.items():
                tokens[row] = tokens[row] if tokens[row - 1] == draft else -1
            self._result = StepResult(tokens, *self._collect(tokens))
            self._tokens, self._reports = None, []
            for history, token in zip(self._histories or (), tokens, strict=False):
                history.append(token)
        return self._result

    def read_before(self) -> None:
        if self.before:
            self.before.result()
            self.before = None

    def _collect(self, tokens: list[int]) -> tuple[dict[int, TokenLogprobs], list[TokenLogprobs]]:
        logprobs, scores, histories = {}, [], self._histories or ()
        for rows, counts, copies in self._reports:
            ids, values, ranks = (copy.numpy() for copy in copies)
            for at, (row, count) in enumerate(zip(rows, counts, strict=True)):
                listed = histories[row].settings.logprob_token_ids if row < len(histories) else ()
                width = ids.shape[1]
                columns = np.r_[: min(count + 1, width), width - len(listed) : width]
                entry = ids[at, columns], values[at, columns], int(ranks[at])
                if row >= len(tokens):
                    scores.append(entry)
                elif tokens[row] >= 0:
                    logprobs[row] = entry
        return logprobs, scores

    def _asking(self, rows: range) -> dict[int, int]:
        """How many logprobs each row wants, if it wants any."""
        histories = self._histories or ()
        counts = ((row, histories[row].settings.num_logprobs) for row in rows)
        return {row: count for row, count in counts if count is not None}

    def _report(
        self,
        rows: Sequence[int],
        counts: Sequence[int],
        logits: Tensor,
        tokens: Tensor,
        listed: Tensor | None = None,
    ) -> None:
        found = sampler.top_logprobs(logits, tokens, max(counts), listed)
        self._reports.append((rows, counts, [self._device.download(each) for each in found]))

    def _spans(self, num_rows: int) -> Iterator[tuple[range, list[range]]]:
        """The rows of each run of the head, with the sampler's slices of them."""
        for start in range(0, num_rows, self._logits_rows):
            rows = range(start, min(num_rows, start + self._logits_rows))
            yield rows, [rows[at : at + SAMPLER_ROWS] for at in range(0, len(rows), SAMPLER_ROWS)]

    def _logits(
        self, hidden: Tensor, head: Callable[[Tensor], Tensor], num_rows: int
    ) -> Iterator[tuple[range, Tensor]]:
        """Drop each slice before taking the next, so that one run's logits live at a time."""
        for rows, slices in self._spans(num_rows):
            logits = head(hidden.narrow(0, rows.start, len(rows)))
            for part in slices if self._histories is not None else ():
                yield part, logits.narrow(0, part.start - rows.start, len(part))
            del logits
