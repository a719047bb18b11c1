"""CTC prefix beam search, with a language model, a lexicon and boosted phrases."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum._core import checks, dispatch
from pathsum.kernels import with_contiguous_rows
from pathsum.kernels.fusion.layout import PHRASES
from pathsum.kernels.prefix import layout
from pathsum.search import fusion
from pathsum.search.ctc_paths import EMPTY, Path, Rows
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.search.phrases import Boost
from pathsum.text.vocabulary import Vocabulary

HANDICAP = 10.0
"""Without it, variants of words long past would fill the beam."""
CHUNK_FRAMES = 4096
"""Longer input is searched in chunks, which bounds the back-pointers' memory."""
MAX_FRAMES = 2**31 - 1


class CTCDecoder:
    """Prefix beam search over a CTC model's characters or subwords, on the scores' device.

    A hypothesis's score is log P(tokens) + `lm_weight` × log P(words) + `word_bonus` × their number + its phrases'
    bonuses, in natural logarithms. P(tokens) sums the alignments that stayed in the beam. So with a wide beam and
    nothing else, the score is minus `ctc_loss`.

    Args:
        tokens: a string for each column of the scores. "|" or " " separates words, or else "▁", "Ġ" or "##" marks them.
        lm: an `NgramLM` or its file, over words in any letter case, or over these tokens.
        beam_size: how many prefixes are kept, and so the most hypotheses.
        blank: its column. By default that of "" or of a usual name such as <pad>, or else one after the last token.
        lexicon: the only words allowed, or a file with one at the start of each line.
        lm_weight, word_bonus: as above; pyctcdecode's `alpha` and `beta`. By default the bonus is 0.8, or for a model
            over tokens, 0.3 for each token.
        unknown_penalty: a word that `lm` lacks has a log-probability of −8, less this for each letter.
        boost_weight: a boosted phrase's bonus for each letter, up to ten letters. It is less in a list of over 100.
        beam_threshold: hypotheses further than this below the best are dropped. By default it is 5 + 10 ×
            `lm_weight` with `lm`, and at least 20 with `lexicon` or `boost`. Without any of them, none is dropped.

    Example:
        >>> decoder = CTCDecoder(["", " ", "a", "c", "p", "t"])
        >>> probs = torch.tensor([[0, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0.3, 0.7]])
        >>> [(each.text, round(each.score, 2)) for each in decoder.decode(probs.log()[None])[0]]
        [('cat', -0.36), ('cap', -1.2)]
        >>> decoder.decode(probs.log()[None], boost=["Cap"])[0][0].words
        [Word(text='cap', start=0, end=3, confidence=0.766...)]
    """

    def __init__(
        self,
        tokens: Iterable[str] | Vocabulary,
        lm: fusion.LanguageModel | None = None,
        beam_size: int = 16,
        *,
        blank: int | None = None,
        lexicon: fusion.Lexicon | None = None,
        lm_weight: float = fusion.LM_WEIGHT,
        word_bonus: float | None = None,
        unknown_penalty: float = fusion.UNKNOWN_PENALTY,
        boost_weight: float = fusion.BOOST_WEIGHT,
        beam_threshold: float | None = None,
    ) -> None:
        self.vocabulary = Vocabulary.from_tokens(tokens, blank)
        self.beam_size = checks.int_in_range("beam_size", beam_size, 1, layout.MAX_BEAM_SIZE)
        is_finite = beam_threshold not in (None, math.inf)
        self.beam_threshold = checks.as_float("beam_threshold", beam_threshold or 0) if is_finite else beam_threshold
        self.fusion = fusion.ShallowFusion(
            self.vocabulary,
            lm,
            lexicon,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            unknown_penalty=unknown_penalty,
            boost_weight=boost_weight,
        )

    def _config(self, mode: int) -> layout.SearchConfig:
        """For tables of shallow fusion with this `mode`."""
        threshold = 5 + 10 * self.fusion.lm_weight if mode else math.inf
        if mode & PHRASES or self.fusion.has_lexicon:
            threshold = max(threshold, 20.0)
        return layout.SearchConfig(
            self.vocabulary.blank,
            layout.num_candidates(self.beam_size, len(self.vocabulary.names)),
            threshold if self.beam_threshold is None else self.beam_threshold,
            HANDICAP if mode else 0.0,
        )

    def decode(
        self, log_probs: Tensor, lengths: checks.IntsLike | None = None, boost: Boost | None = None
    ) -> list[list[TimedHypothesis]]:
        """For each utterance, its hypotheses, best first. There is always one.

        Args:
            log_probs: B×T×V log-probabilities.
            lengths: B numbers of frames; by default T.
            boost: words and phrases to favour, in any letter case: one list for all utterances, or a list for each. A
                dict in place of a list gives each phrase its whole bonus.
        """
        checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
        return self.open(len(log_probs), boost)._search("log_probs", log_probs, lengths, True)  # noqa: SLF001

    def open(self, batch_size: int = 1, boost: Boost | None = None) -> "CTCStream":
        """A search of `batch_size` utterances whose frames arrive in chunks."""
        return CTCStream(self, checks.int_in_range("batch_size", batch_size, 0), boost)


class CTCStream:
    """From `CTCDecoder.open`. However the frames are cut, `finish` gives what `decode` gives.

    It keeps the beam and its hypotheses' tokens, and nothing for each frame.
    """

    def __init__(self, decoder: CTCDecoder, batch_size: int, boost: Boost | None) -> None:
        self._decoder, self._prepared = decoder, decoder.fusion.prepare(boost, batch_size)
        self._tables = {fusion.HOST: self._prepared.tables}
        self._beams = layout.first_beams(self._prepared.start.numpy(), decoder.beam_size)
        self._frames = np.zeros(batch_size, np.int64)
        self._paths = [[EMPTY]] * batch_size
        """For each utterance, each state's."""
        self._no_frames = torch.empty(batch_size, 0, len(decoder.vocabulary.names), device=fusion.HOST)
        self._result: list[list[TimedHypothesis]] | None = None

    def advance(self, chunk: Tensor, lengths: checks.IntsLike | None = None) -> list[list[TimedHypothesis]]:
        """Search B×T×V further log-probabilities, and return each utterance's hypotheses so far.

        Their scores include an estimate for the unfinished word, and a share of an unfinished phrase's bonus.
        """
        checks.check_scores("chunk", chunk, (3,), "B×T×V")
        if self._result is not None:
            raise ValueError("the stream is finished: open another")
        hypotheses = self._search("chunk", chunk, lengths, False)
        self._no_frames = chunk.new_empty(self._no_frames.shape)  # So that `finish` uses the same compiled kernel.
        return hypotheses

    def finish(self) -> list[list[TimedHypothesis]]:
        """End the utterances, and return their hypotheses."""
        if self._result is None:
            self._result = self._search("chunk", self._no_frames, None, True)
        return self._result

    def _search(
        self, name: str, scores: Tensor, lengths: checks.IntsLike | None, is_final: bool
    ) -> list[list[TimedHypothesis]]:
        (batch, frames, columns), names = scores.shape, self._decoder.vocabulary.names
        if batch != len(self._beams):
            raise ValueError(f"{name} has {batch} utterances, but the stream has {len(self._beams)}")
        if columns != len(names):
            raise ValueError(f"{name} has {columns} columns, but there are {len(names)} tokens, with the blank")
        counts = (
            np.full(batch, frames) if lengths is None else checks.lengths_on_host("lengths", lengths, batch, frames)
        )
        if (self._frames + counts).max(initial=0) > MAX_FRAMES:
            raise ValueError(f"a stream may have at most {MAX_FRAMES:,} frames")
        scores, longest = dispatch.to_backend(scores.detach()), int(counts.max(initial=0))
        if scores.is_cuda and self._decoder.beam_size > layout.MAX_GPU_BEAM_SIZE:
            warnings.warn(f"a beam_size above {layout.MAX_GPU_BEAM_SIZE} is searched on the CPU", stacklevel=3)
            scores = scores.cpu()
        for first in range(0, max(longest, 1), CHUNK_FRAMES):
            end = min(first + CHUNK_FRAMES, longest)
            is_last = is_final and end == longest
            paths = self._search_chunk(scores[:, first:end], (counts - first).clip(0, end - first), is_last)
            if not is_last:
                self._extend_paths(paths)
        return self._hypotheses(paths if is_final else None)

    def _search_chunk(self, scores: Tensor, counts: NDArray[Any], is_final: bool) -> layout.Paths:
        decoder = self._decoder
        if (tables := self._tables.get(scores.device)) is None:
            tables = self._tables[scores.device] = decoder.fusion.on_device(self._prepared.tables, scores.device)
        config = decoder._config(tables.mode)  # noqa: SLF001
        paths: layout.Paths = kernels.load("prefix", scores.device).search(
            with_contiguous_rows(scores), np.stack([self._frames, counts], 1), self._beams, tables, config, is_final
        )
        self._frames += counts
        return paths

    def _extend_paths(self, paths: layout.Paths) -> None:
        for b, (summaries, tokens) in enumerate(zip(paths.summaries, paths.tokens, strict=True)):
            self._paths[b] = [
                _followed(self._paths[b], summary, tokens[divmod(state, 2)])
                for state, summary in enumerate(summaries.reshape(-1, 3).tolist())
            ]

    def _hypotheses(self, last: layout.Paths | None) -> list[list[TimedHypothesis]]:
        """`last` is what the final chunk adds to the paths."""
        beams, paths, vocabulary = self._beams, list(self._paths), self._decoder.vocabulary
        scores = np.logaddexp(beams["blank_score"], beams["token_score"]) + beams["fusion_score"]
        ends_in_token, size = beams["token_score"] > beams["blank_score"], self._decoder.beam_size

        def rows(number: int) -> Rows:
            b, slot = divmod(number, size)
            if last is None:
                return paths[b][2 * slot + bool(ends_in_token[b, slot])].rows()
            return _followed(paths[b], last.summaries[b, slot, 0].tolist(), last.tokens[b, slot, 0]).rows()

        deferred, orders = TimedHypothesis.deferred, (-scores).argsort(kind="stable")
        return [
            [deferred(rows, b * size + slot, row[slot], vocabulary) for slot in order if row[slot] > -math.inf]
            or [_without_last_word(deferred(rows, b * size, row[0], vocabulary), vocabulary)]
            for b, (row, order) in enumerate(zip(scores.tolist(), orders.tolist(), strict=True))
        ]


def _followed(paths: list[Path], summary: list[int], tokens: Rows) -> Path:
    """One of the states' paths, with what a chunk adds to it."""
    count, origin, carried = summary
    return EMPTY if origin < 0 else paths[origin].extended(carried, tokens[:count][::-1])


def _without_last_word(best: TimedHypothesis, vocabulary: Vocabulary) -> TimedHypothesis:
    """What is left when every hypothesis ends in the middle of a lexicon's word."""
    words = vocabulary.split_words(best.tokens)
    end = words[-2][-1] + 1 if len(words) > 1 else 0
    fields = best.tokens[:end], best.frames[:end], best.durations[:end], best.confidences[:end]
    return TimedHypothesis(*fields, best.score, vocabulary)
