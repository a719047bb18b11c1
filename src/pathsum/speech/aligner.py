"""Aligning a recording with its text."""

import itertools
import os
from pathlib import Path

import torch
from numpy.typing import ArrayLike

from pathsum.align.forced import forced_align
from pathsum.align.spans import TokenSpan, merge_tokens
from pathsum.speech.alignment import Alignment, Word
from pathsum.speech.audio import samples_of
from pathsum.speech.model import DEFAULT_MODEL, SHORTEST_SECONDS, AcousticModel, Progress, choose_device
from pathsum.speech.text import read_text

WILDCARD_SCORE = -1.0
"""What a word that cannot be spelled scores on any frame: below a pause's blank, above a wrong letter."""


class Aligner:
    """Finds when each word of a text is said. It holds the model, so make one and use it often.

    Args:
        model: a Hugging Face CTC model's name, or its folder.
        device: where the model and the search run; the GPU by default, if there is one.
    """

    def __init__(
        self, model: str | os.PathLike[str] = DEFAULT_MODEL, *, device: str | torch.device | None = None
    ) -> None:
        self._model = AcousticModel(model, choose_device(device))
        self._speller = self._model.speller

    def align(
        self,
        audio: str | os.PathLike[str] | ArrayLike,
        text: str | os.PathLike[str],
        *,
        sample_rate: int | None = None,
        progress: Progress | None = None,
    ) -> Alignment:
        """Give times to every word of `text`; a word is whatever white space sets apart.

        Args:
            audio: a file, or one channel of samples with their `sample_rate`.
            text: the words as a string, or their file as a `Path`.
            progress: called with the seconds of audio done, and the seconds in all.

        Raises:
            ValueError: for a file that cannot be understood, or a text that cannot be spelled or cannot fit.
            OSError: for a file that cannot be read.
        """
        source = "the text" if isinstance(text, str) else str(text)
        words = (text if isinstance(text, str) else read_text(Path(text))).split()
        target, places = self._spell(words, source)
        (name, samples), model = samples_of(audio, sample_rate, self._model.rate), self._model
        if len(samples) < SHORTEST_SECONDS * model.rate:
            raise ValueError(f"{name}: lasts less than {SHORTEST_SECONDS} s, too short to align")
        # The estimate spares a long wait for the model; only its output gives the exact count.
        self._check_fit(target, len(samples) // model.hop + 2, len(samples), source)
        scores = model.emissions(samples, progress)
        self._check_fit(target, len(scores), len(samples), source)
        scores = torch.nn.functional.pad(scores, (0, 1), value=WILDCARD_SCORE)
        labels, picked = forced_align(scores[None], [target], blank=model.blank)
        spans = merge_tokens(labels[0], picked[0].exp(), model.blank)
        return Alignment(tuple(self._timed(words, [spans[place] for place in places])))

    def _spell(self, words: list[str], source: str) -> tuple[list[int], list[slice]]:
        """The target, and each word's place in it. The wildcard is one column past the model's."""
        target: list[int] = []
        places, letters_lost, letters = [], 0, 0
        for word in words:
            tokens = self._speller.spell(word)
            letters += (count := sum(map(str.isalpha, word)))
            if tokens is None:
                tokens, letters_lost = [self._model.columns], letters_lost + count
            if tokens and target and self._speller.separator is not None:
                target.append(self._speller.separator)
            places.append(slice(len(target), len(target) + len(tokens)))
            target += tokens
        if not target:
            raise ValueError(f"{source}: holds no words")
        if letters_lost > letters / 2 or letters == 0:
            example = next((word for word in words if self._speller.spell(word) is None), None)
            if example is not None:
                raise ValueError(
                    f"{source}: the model cannot spell most of this script, such as {example[:40]!r}: "
                    "write numbers out, or choose a model for its language"
                )
        return target, places

    def _check_fit(self, target: list[int], frames: int, samples: int, source: str) -> None:
        needed = len(target) + sum(a == b for a, b in itertools.pairwise(target))
        if needed > frames:
            raise ValueError(
                f"{source}: is too long for the audio: it needs {needed} frames ({self._model.seconds(needed):.2f} s), "
                f"and the audio lasts {samples / self._model.rate:.2f} s"
            )

    def _timed(self, words: list[str], spans_of_words: list[list[TokenSpan]]) -> list[Word]:
        """Lone punctuation takes no time, and sits where the word before it ends."""
        timed, end = [], next(spans[0].start for spans in spans_of_words if spans)
        for word, spans in zip(words, spans_of_words, strict=True):
            start, end = (spans[0].start, spans[-1].end) if spans else (end, end)
            heard = [span for span in spans if span.token not in (self._speller.separator, self._model.columns)]
            score = sum(span.score * len(span) for span in heard) / sum(map(len, heard)) if heard else float(not spans)
            timed.append(Word(word, self._model.seconds(start), self._model.seconds(end), round(score, 6)))
        return timed
