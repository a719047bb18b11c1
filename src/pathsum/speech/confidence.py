"""From words with frames to a result: times, confidences, gaps, and whether the text belongs to the audio."""

import bisect
import itertools
import math
import unicodedata
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum.speech import results
from pathsum.speech.decoding import Emissions, greedy_words
from pathsum.speech.results import AlignedText, AlignedWord, Character, Gap, Line
from pathsum.speech.text.parse import ParsedText
from pathsum.speech.text.tokenize import spoken_parts
from pathsum.speech.word_alignment import ABSENT, WILDCARD, WordPath

MIN_GAP_LETTERS, GAP_PAUSE_SECONDS = 2, 2.0
"""A gap is listed if the model recognises this many letters in it, and ends at a pause this long."""
LINE_TEMPERATURE = 4
"""A word that the model misrecognises loses 1 to 4 nats a token, and one that was not said 10 or more. At this
temperature a line's confidence forgives the first and not the second."""
MIN_MATCH = 0.5
MISMATCH = "the text seems to belong to another recording"


class Scorer:
    def __init__(self, emissions: Emissions, lines: list[list[WordPath]]) -> None:
        self.vocabulary, self.seconds, self.lines = emissions.vocabulary, emissions.seconds, lines
        log_probs = emissions.log_probs
        tokens, is_taken = np.full(len(log_probs), self.vocabulary.blank), np.zeros(len(log_probs), bool)
        for path in itertools.chain(*lines):
            if path.spans:
                is_taken[path.spans[0].start : path.spans[-1].end] = True
            for span in path.spans if path.chosen is not WILDCARD else ():
                tokens[span.start : span.end] = span.token
        best, greedy = (part.cpu() for part in log_probs.max(1))
        own = log_probs.gather(1, torch.from_numpy(tokens).to(log_probs.device)[:, None])[:, 0].cpu()
        self.regrets = np.append(0, (best - own).clamp(max=1e3).double().cumsum(0).numpy()).tolist()
        self.letters_recognized = sum(len(word) for word, _ in greedy_words(self.vocabulary, greedy)[0])
        self.gaps = list(self._gaps(greedy, is_taken, emissions.frame_seconds))

    def _gaps(self, greedy: Tensor, is_taken: NDArray[np.bool_], frame_seconds: float) -> Iterator[Gap]:
        is_letter = np.array(list(map(bool, self.vocabulary.pieces)))[greedy.numpy()]
        speech = np.flatnonzero(is_letter & ~is_taken)
        is_new = (np.diff(is_taken.cumsum()[speech]) > 0) | (np.diff(speech) * frame_seconds > GAP_PAUSE_SECONDS)
        for frames in np.split(speech, np.flatnonzero(is_new) + 1) if len(speech) else ():
            first, end = int(frames[0]), int(frames[-1]) + 1
            words = [word for word, _ in greedy_words(self.vocabulary, greedy[first:end])[0]]
            if sum(map(len, words)) >= MIN_GAP_LETTERS:
                yield Gap(self.seconds(first), self.seconds(end), " ".join(words))

    def _characters(self, path: WordPath) -> tuple[Character, ...]:
        """Where the spelling is longer or shorter than the word, the characters share its tokens in proportion."""
        letters = list[str]()
        for letter in "".join(spoken_parts(path.chosen.text)):
            letters += [letters.pop() + letter if letters and unicodedata.combining(letter) else letter]
        spans = [span for span in path.spans for _ in self.vocabulary.pieces[span.token]] or path.spans
        found = []
        for i, letter in enumerate(letters):
            first, last = spans[i * len(spans) // len(letters)], spans[-(-(i + 1) * len(spans) // len(letters)) - 1]
            found.append(Character(letter, self.seconds(first.start), self.seconds(last.end), round(first.score, 6)))
        return tuple(found)

    def _word(self, path: WordPath, text: str, at: int, is_spoken: bool) -> AlignedWord:
        """A word without frames sits at the frame `at`."""
        offsets, spans = (path.word.start, path.word.end), path.spans
        start, end = (spans[0].start, spans[-1].end) if spans else (at, at)
        timed = (text[slice(*offsets)], self.seconds(start), self.seconds(end))
        if path.chosen is ABSENT:
            return AlignedWord(*timed, 1.0, 1.0, results.SILENT, offsets)
        if path.chosen is WILDCARD or not spans:
            return AlignedWord(*timed, 0.0, 0.0, results.WILDCARD if is_spoken else results.UNSPOKEN, offsets)
        letters = [span for span in spans if span.token != self.vocabulary.separator]
        score = round(sum(span.score * len(span) for span in letters) / sum(map(len, letters)), 6)
        confidence = round(math.exp((self.regrets[start] - self.regrets[end]) / len(spans)), 6)
        kind = results.SPELLED if is_spoken else results.UNSPOKEN
        reading = path.chosen.text if path.chosen.is_reading else None
        return AlignedWord(*timed, score, confidence, kind, offsets, reading, self._characters(path))

    def _lines(self, text: ParsedText, is_found: bool) -> Iterator[tuple[Line, int, float]]:
        """Each with its letters, and how many of those are confirmed."""
        at = next((path.spans[0].start for path in itertools.chain(*self.lines) if path.spans), 0)
        gap_starts = [gap.start for gap in self.gaps]
        unwritten = np.cumsum([0, *(len(gap.heard.replace(" ", "")) for gap in self.gaps)]).tolist()
        for paths, speaker in zip(self.lines, text.speakers, strict=True):
            at, words, weights = next((path.spans[0].start for path in paths if path.spans), at), [], []
            is_spoken = is_found and any(path.spans for path in paths)
            for path in paths:
                words.append(word := self._word(path, text.text, at, is_spoken))
                letters = len(word.characters) or len(path.word.forms[0]) * (word.kind != results.SILENT)
                weights.append((letters, word.confidence))
                at = path.spans[-1].end if path.spans else at
            start, end, offsets = words[0].start, words[-1].end, (words[0].offsets[0], words[-1].offsets[1])
            missing = unwritten[bisect.bisect(gap_starts, end - 1e-9)] - unwritten[bisect.bisect(gap_starts, start)]
            letters = sum(count for count, _ in weights)
            likely = sum(count * confidence ** (1 / LINE_TEMPERATURE) for count, confidence in weights)
            confidence = round(likely / max(letters + missing * is_spoken, 1), 6)
            line = Line(text.text[slice(*offsets)], start, end, confidence, is_spoken, offsets, tuple(words), speaker)
            yield line, letters, sum(count * confidence for count, confidence in weights)

    def result(self, text: ParsedText, end: float, is_found: bool) -> AlignedText:
        """`is_found` is false if the search skipped every line, and the words have only the best frames there were."""
        lines, letters, confirmed = zip(*self._lines(text, is_found), strict=True)
        # A chapter with the text of its book, and a long recording with an extract, each match on one side.
        of_text, of_speech = (sum(confirmed) / max(count, 1) for count in (sum(letters), self.letters_recognized))
        is_mismatch = not is_found or max(of_text, of_speech) < MIN_MATCH
        warnings = (f"{MISMATCH}: {of_text:.0%} of it matches what the model recognises",) * is_mismatch
        words = tuple(word for line in lines for word in line.words)
        return AlignedText(words, lines, tuple(self.gaps), warnings, text.text, self.seconds(0), round(end, 6))
