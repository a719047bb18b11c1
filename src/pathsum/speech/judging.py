"""From words with frames to an alignment: times, confidences, gaps, and whether the text belongs to the audio."""

import bisect
import itertools
import math
import unicodedata
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum.speech import alignment
from pathsum.speech.alignment import AlignedWord, Alignment, Character, Gap, Line
from pathsum.speech.placing import ABSENT, WILD, Unit
from pathsum.speech.script import Script
from pathsum.speech.spelling import spoken_parts
from pathsum.speech.transcript import words_of
from pathsum.text.vocabulary import Vocabulary

FEWEST_GAP_LETTERS, GAP_PAUSE_SECONDS = 2, 2.0
"""A gap is listed if the model hears this many letters in it, and ends at a pause this long."""
LEAST_MATCH = 0.5
FOREIGN = "the text seems to belong to another recording"


class Judge:
    def __init__(
        self, scores: Tensor, tokens: Vocabulary, frame_seconds: float, start: float, lines: list[list[Unit]]
    ) -> None:
        self.tokens, self.frame_seconds, self.start, self.lines = tokens, frame_seconds, start, lines
        path, is_taken = np.full(len(scores), tokens.blank), np.zeros(len(scores), bool)
        for unit in itertools.chain(*lines):
            if unit.spans:
                is_taken[unit.spans[0].start : unit.spans[-1].end] = True
            for span in unit.spans if unit.chosen is not WILD else ():
                path[span.start : span.end] = span.token
        best, columns = (part.cpu() for part in scores.max(1))
        own = scores.gather(1, torch.from_numpy(path).to(scores.device)[:, None])[:, 0].cpu()
        self.regrets = np.append(0, (best - own).clamp(max=1e3).double().cumsum(0).numpy()).tolist()
        self.letters_heard = sum(len(word) for word, _ in words_of(tokens, columns)[0])
        self.gaps = list(self._gaps(columns, is_taken))

    def _seconds(self, frame: int) -> float:
        return round(self.start + frame * self.frame_seconds, 6)

    def _gaps(self, columns: Tensor, is_taken: NDArray[np.bool_]) -> Iterator[Gap]:
        is_letter = np.array(list(map(bool, self.tokens.pieces)))[columns.numpy()]
        speech = np.flatnonzero(is_letter & ~is_taken)
        is_new = (np.diff(is_taken.cumsum()[speech]) > 0) | (np.diff(speech) * self.frame_seconds > GAP_PAUSE_SECONDS)
        for frames in np.split(speech, np.flatnonzero(is_new) + 1) if len(speech) else ():
            first, end = int(frames[0]), int(frames[-1]) + 1
            words = [word for word, _ in words_of(self.tokens, columns[first:end])[0]]
            if sum(map(len, words)) >= FEWEST_GAP_LETTERS:
                yield Gap(self._seconds(first), self._seconds(end), " ".join(words))

    def _characters(self, unit: Unit) -> tuple[Character, ...]:
        """Where the spelling is longer or shorter than the word, the characters share its tokens in proportion."""
        said = "".join(spoken_parts(unit.chosen.reading or unit.written.said))
        letters = list[str]()
        for letter in said:
            letters += [letters.pop() + letter if letters and unicodedata.combining(letter) else letter]
        spans = [span for span in unit.spans for _ in self.tokens.pieces[span.token]] or unit.spans
        found = []
        for i, letter in enumerate(letters):
            first, last = spans[i * len(spans) // len(letters)], spans[-(-(i + 1) * len(spans) // len(letters)) - 1]
            found.append(Character(letter, self._seconds(first.start), self._seconds(last.end), round(first.score, 6)))
        return tuple(found)

    def _word(self, unit: Unit, text: str, at: int, is_spoken: bool) -> AlignedWord:
        """A word without frames sits at the frame `at`."""
        offsets, spans = (unit.written.start, unit.written.end), unit.spans
        start, end = (spans[0].start, spans[-1].end) if spans else (at, at)
        times = (text[slice(*offsets)], self._seconds(start), self._seconds(end))
        if unit.chosen is ABSENT:
            return AlignedWord(*times, 1.0, 1.0, alignment.SILENT, offsets)
        if unit.chosen is WILD or not spans:
            return AlignedWord(*times, 0.0, 0.0, alignment.WILDCARD if is_spoken else alignment.UNSPOKEN, offsets)
        heard = [span for span in spans if span.token != self.tokens.separator]
        score = sum(span.score * len(span) for span in heard) / sum(map(len, heard))
        confidence = math.exp((self.regrets[start] - self.regrets[end]) / len(spans))
        kind = alignment.SPELLED if is_spoken else alignment.UNSPOKEN
        return AlignedWord(
            *times, round(score, 6), round(confidence, 6), kind, offsets, unit.chosen.reading, self._characters(unit)
        )

    def _lines(self, text: str, is_found: bool) -> Iterator[tuple[Line, int, float]]:
        """Each with its letters, and how many of those are confirmed."""
        at = next((unit.spans[0].start for unit in itertools.chain(*self.lines) if unit.spans), 0)
        gap_starts = [gap.start for gap in self.gaps]
        unwritten = np.cumsum([0, *(len(gap.heard.replace(" ", "")) for gap in self.gaps)])
        for units in self.lines:
            at, words = next((unit.spans[0].start for unit in units if unit.spans), at), []
            is_spoken = is_found and any(unit.spans for unit in units)
            for unit in units:
                words.append(self._word(unit, text, at, is_spoken))
                at = unit.spans[-1].end if unit.spans else at
            counts = [
                len(w.characters) or len(u.written.said) * (w.kind != alignment.SILENT)
                for w, u in zip(words, units, strict=True)
            ]
            confirmed = sum(count * word.confidence for count, word in zip(counts, words, strict=True))
            start, end, offsets = words[0].start, words[-1].end, (words[0].offsets[0], words[-1].offsets[1])
            missing = (
                int(unwritten[bisect.bisect(gap_starts, end - 1e-9)] - unwritten[bisect.bisect(gap_starts, start)])
                if is_spoken
                else 0
            )
            confidence = round(confirmed / max(sum(counts) + missing, 1), 6)
            yield (
                Line(text[slice(*offsets)], start, end, confidence, is_spoken, offsets, tuple(words)),
                sum(counts),
                confirmed,
            )

    def alignment(self, script: Script, end: float, is_found: bool) -> Alignment:
        """`is_found` is false if the search skipped every line, and the words have only the best frames there were."""
        lines, letters, confirmed = zip(*self._lines(script.text, is_found), strict=True)
        # A chapter with the text of its book, and a long recording with an extract, each match on one side.
        of_text, of_speech = (sum(confirmed) / max(count, 1) for count in (sum(letters), self.letters_heard))
        warnings = []
        if not is_found or max(of_text, of_speech) < LEAST_MATCH:
            warnings.append(f"{FOREIGN}: {of_text:.0%} of it matches what the model hears")
        words = tuple(word for line in lines for word in line.words)
        return Alignment(words, lines, tuple(self.gaps), tuple(warnings), script.text, self.start, round(end, 6))
