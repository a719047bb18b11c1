"""From words with frames to a result: times, confidences, gaps, and whether the text belongs to the audio."""

import bisect
import dataclasses
import itertools
import math
import unicodedata
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum.align.spans import TokenSpan
from pathsum.speech import results
from pathsum.speech.decoding import Emissions, greedy_words
from pathsum.speech.edges import EdgeRefiner, Ints
from pathsum.speech.results import AlignedText, AlignedWord, Character, Gap, Line, Token
from pathsum.speech.text.parse import ParsedText
from pathsum.speech.text.sounds import outer_sounds
from pathsum.speech.text.tokenize import spoken_parts
from pathsum.speech.word_alignment import ABSENT, WILDCARD, WordPath

MIN_GAP_LETTERS, GAP_PAUSE_SECONDS = 2, 2.0
"""A gap is listed if the model recognises this many letters in it, and ends at a pause this long."""
LINE_TEMPERATURE = 4
"""A word that the model misrecognises loses 1 to 4 nats a token, and one that was not said 10 or more. At this
temperature a line's confidence forgives the first and not the second."""
MIN_MATCH = 0.5
MISMATCH = "the text seems to belong to another recording"


def _pairs(pairs: list[tuple[Any, Any]], kind: type = int) -> NDArray[Any]:
    return np.array(pairs, kind).reshape(-1, 2)


class _Timed(NamedTuple):
    """A word's tokens that stand for a sound, and the start and end of each."""

    spans: list[TokenSpan]
    edges: list[list[float]]


class Scorer:
    def __init__(self, emissions: Emissions, lines: list[list[WordPath]]) -> None:
        self.vocabulary, self.seconds, self.lines = emissions.vocabulary, emissions.seconds, lines
        log_probs, self._clock = emissions.log_probs, (emissions.start, emissions.frame_seconds)
        tokens, is_taken = np.full(len(log_probs), self.vocabulary.blank), np.zeros(len(log_probs), bool)
        for path in itertools.chain(*lines):
            if path.spans:
                is_taken[path.spans[0].start : path.spans[-1].end] = True
            for span in path.spans if path.chosen is not WILDCARD else ():
                tokens[span.start : span.end] = span.token
        best, greedy = (part.cpu() for part in log_probs.max(1))
        own = log_probs.gather(1, torch.from_numpy(tokens).to(log_probs.device)[:, None])[:, 0].cpu()
        self.regrets = np.append(0, (best - own).clamp(max=1e3).double().cumsum(0).numpy()).tolist()
        self.letters_recognized = int(self.vocabulary.piece_lengths[greedy.unique_consecutive().numpy()].sum())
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

    def _sounding(self, path: WordPath) -> list[TokenSpan]:
        """Without separators, and marks of a word's start. A wildcard is one token."""
        first, last, pieces = path.spans[0], path.spans[-1], self.vocabulary.pieces
        spans = [] if path.chosen is WILDCARD else [span for span in path.spans if pieces[span.token]]
        if not spans:
            return [TokenSpan(first.token, first.start, last.end, first.score)]
        return spans if spans[0] is first else [dataclasses.replace(spans[0], start=first.start), *spans[1:]]

    def _sounds(self, placed: list[WordPath], tokens: Ints, bounds: Ints, is_english: bool) -> Ints:
        """Each token's first and last. A whole word's spelling tells more than its outer letters do."""
        pieces, (used, places) = self.vocabulary.pieces, np.unique(tokens, return_inverse=True)
        sounds = _pairs([outer_sounds(pieces[token] if token < len(pieces) else "") for token in used.tolist()])[places]
        is_spelled = np.array([not path.chosen.is_phones for path in placed], bool)
        outer = _pairs([outer_sounds(path.chosen.text, is_english) for path in placed])[is_spelled]
        sounds[bounds[:-1][is_spelled], 0], sounds[bounds[1:][is_spelled] - 1, 1] = outer.T
        return sounds

    def _timed(self, refiner: EdgeRefiner | None) -> tuple[list[_Timed], list[Gap]]:
        """For each word that has frames. The gaps are refined with them, so that no word takes their sound."""
        placed = [path for line in self.lines for path in line if path.spans]
        words, gaps, (start, frame_seconds) = list(map(self._sounding, placed)), self.gaps, self._clock
        bounds = np.cumsum([0, *map(len, words)])
        spans = np.array([each for own in words for s in own for each in (s.token, s.start, s.end)], int).reshape(-1, 3)
        edges = (start + spans[:, 1:] * frame_seconds).round(6)
        if refiner is not None:
            sounds, starts_word = (
                self._sounds(placed, spans[:, 0], bounds, refiner.is_english),
                np.zeros(len(spans), bool),
            )
            starts_word[bounds[:-1]] = True
            at = bounds[np.searchsorted(edges[bounds[:-1], 0], [gap.start for gap in gaps])]
            spikes = np.insert(edges, at, _pairs([(gap.start, gap.end) for gap in gaps], float), 0)
            sounds = np.insert(sounds, at, _pairs([outer_sounds(gap.heard, refiner.is_english) for gap in gaps]), 0)
            found, rows = refiner.refine(spikes, sounds, np.insert(starts_word, at, True)), at + np.arange(len(at))
            gaps = [Gap(a, b, gap.heard) for gap, (a, b) in zip(gaps, found[rows].tolist(), strict=True)]
            edges = np.delete(found, rows, 0)
        listed, ranges = edges.tolist(), itertools.pairwise(bounds.tolist())
        return [_Timed(own, listed[a:b]) for own, (a, b) in zip(words, ranges, strict=True)], gaps

    def _tokens(self, timed: _Timed) -> tuple[Token, ...]:
        """Part of a character goes by its token's name."""
        names, pieces, tokens = self.vocabulary.names, self.vocabulary.pieces, []
        for span, (start, end) in zip(*timed, strict=True):
            text = names[span.token] if "\ufffd" in pieces[span.token] else pieces[span.token]
            tokens.append(Token(text, start, end, round(span.score, 6)))
        return tuple(tokens)

    def _characters(self, path: WordPath, timed: _Timed, tokens: tuple[Token, ...]) -> tuple[Character, ...]:
        """Where the spelling is longer or shorter than the word, the characters share its tokens in proportion."""
        text, pieces, letters = path.chosen.text, self.vocabulary.pieces, list[str]()
        if text.isascii() and text.isalpha() and len(text) == len(tokens) == sum([len(each.token) for each in tokens]):
            return tuple([Character(c, each.start, each.end, each.score) for c, each in zip(text, tokens, strict=True)])
        for letter in "".join(spoken_parts(text)):
            letters += [letters.pop() + letter if letters and unicodedata.combining(letter) else letter]
        shares = [each for each, span in zip(tokens, timed.spans, strict=True) for _ in pieces[span.token] or " "]
        found, size = [], len(shares)
        for i, letter in enumerate(letters):
            first, last = shares[i * size // len(letters)], shares[-(-(i + 1) * size // len(letters)) - 1]
            found.append(Character(letter, first.start, last.end, first.score))
        return tuple(found)

    def _word(self, path: WordPath, timed: _Timed | None, text: str, at: float, is_spoken: bool) -> AlignedWord:
        """A word without frames sits at the time `at`."""
        offsets, spans = (path.word.start, path.word.end), path.spans
        head = (text[slice(*offsets)], *((timed.edges[0][0], timed.edges[-1][1]) if timed else (at, at)))
        if path.chosen is ABSENT:
            return AlignedWord(*head, 1.0, 1.0, results.SILENT, offsets)
        if path.chosen is WILDCARD or not timed:
            return AlignedWord(*head, 0.0, 0.0, results.WILDCARD if is_spoken else results.UNSPOKEN, offsets)
        letters = [(span.score, span.end - span.start) for span in spans if span.token != self.vocabulary.separator]
        score = round(sum([mean * frames for mean, frames in letters]) / sum([frames for _, frames in letters]), 6)
        confidence = round(math.exp((self.regrets[spans[0].start] - self.regrets[spans[-1].end]) / len(spans)), 6)
        kind, tokens = results.SPELLED if is_spoken else results.UNSPOKEN, self._tokens(timed)
        reading, characters = (
            path.chosen.text if path.chosen.is_reading else None,
            self._characters(path, timed, tokens),
        )
        return AlignedWord(*head, score, confidence, kind, offsets, reading, characters, tokens)

    def _lines(
        self, text: ParsedText, placed: list[_Timed], gaps: list[Gap], is_found: bool
    ) -> Iterator[tuple[Line, int, float]]:
        """Each with its letters, and how many of those are confirmed."""
        at, coming = placed[0].edges[0][0] if placed else self.seconds(0), iter(placed)
        gap_starts = [gap.start for gap in gaps]
        unwritten = np.cumsum([0, *(len(gap.heard.replace(" ", "")) for gap in gaps)]).tolist()
        for paths, speaker in zip(self.lines, text.speakers, strict=True):
            times, words, weights = [next(coming) if path.spans else None for path in paths], [], []
            at, is_spoken = next((timed.edges[0][0] for timed in times if timed), at), is_found and any(times)
            for path, timed in zip(paths, times, strict=True):
                words.append(word := self._word(path, timed, text.text, at, is_spoken))
                letters = len(word.characters) or len(path.word.forms[0]) * (word.kind != results.SILENT)
                weights.append((letters, word.confidence))
                at = word.end
            start, end, offsets = words[0].start, words[-1].end, (words[0].offsets[0], words[-1].offsets[1])
            missing = unwritten[bisect.bisect(gap_starts, end - 1e-9)] - unwritten[bisect.bisect(gap_starts, start)]
            letters = sum(count for count, _ in weights)
            likely = sum(count * confidence ** (1 / LINE_TEMPERATURE) for count, confidence in weights)
            confidence = round(likely / max(letters + missing * is_spoken, 1), 6)
            line = Line(text.text[slice(*offsets)], start, end, confidence, is_spoken, offsets, tuple(words), speaker)
            yield line, letters, sum(count * confidence for count, confidence in weights)

    def result(self, text: ParsedText, end: float, is_found: bool, refiner: EdgeRefiner | None) -> AlignedText:
        """`is_found` is false if the search skipped every line, and the words have only the best frames there were."""
        placed, gaps = self._timed(refiner)
        lines, letters, confirmed = zip(*self._lines(text, placed, gaps, is_found), strict=True)
        # A chapter with the text of its book, and a long recording with an extract, each match on one side.
        of_text, of_speech = (sum(confirmed) / max(count, 1) for count in (sum(letters), self.letters_recognized))
        is_mismatch = not is_found or max(of_text, of_speech) < MIN_MATCH
        warnings = (f"{MISMATCH}: {of_text:.0%} of it matches what the model recognises",) * is_mismatch
        words = tuple(word for line in lines for word in line.words)
        return AlignedText(words, lines, tuple(gaps), warnings, text.text, self.seconds(0), round(end, 6))
