"""Aligning a text with a transducer.

A transducer's scores depend on the labels so far, so a search that may skip any line would need the whole lattice for
every way to skip. The work is therefore split. First the greedy transcript is laid out as the scores of a CTC model of
letters, in which `word_alignment` finds the lines, the gaps and the readings. Then the words that were said go through
a band of the transducer's own lattice, which gives each token its frame and its probability.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pathsum import kernels
from pathsum.align.spans import TokenSpan
from pathsum.kernels.transducer.layout import steps_of
from pathsum.ops.logsumexp import logsumexp
from pathsum.search.hypotheses import TimedHypothesis
from pathsum.speech.confidence import Scorer
from pathsum.speech.decoding import Heard, heard_words, is_spoken
from pathsum.speech.models.parakeet import ParakeetTransducer
from pathsum.speech.text.tokenize import Tokenizer, spoken_parts
from pathsum.speech.word_alignment import WILDCARD, WordPath
from pathsum.text.vocabulary import Vocabulary

SUBFRAMES = 4
"""The letters' frames in each of the model's, which may hold a whole word."""
MISMATCH_COST = 7.0
"""Of a letter that was not recognised there. At the default gap penalty, a line may have two in five wrong."""
SURE_SECONDS, UNSURE_SECONDS, BREAK_SECONDS = 0.32, 3.0, 2.0
"""The band reaches this far from a recognised token, and from any other word. The lattice skips a longer pause."""
CHUNK_LABELS, CONTEXT_LABELS, CHUNKS_AT_ONCE = 96, 32, 32
"""The predictor was trained on utterances, so it takes the text in chunks, each after some of the labels before it."""
MAX_LOGITS = 1 << 24

Array = NDArray[Any]


class LetterTokenizer(Tokenizer):
    """The letters of a model's tokens, in lower case."""

    def __init__(self, tokens: Vocabulary) -> None:
        letters = {letter for piece in tokens.pieces for part in spoken_parts(piece.lower()) for letter in part}
        names = ("<blank>", "|", *sorted(letters | {"'"}))
        self._columns = {name: column for column, name in enumerate(names[2:], 2)}
        super().__init__(Vocabulary(names, 0, 1), by_character=True)

    def _encode(self, text: str, after_space: bool) -> list[int] | None:
        return [self._columns[letter] for letter in text] if self._columns.keys() >= set(text) else None


class Band(NamedTuple):
    """For each label: itself, its first and last possible frame, and whether the frames before it are skipped."""

    labels: Array
    lows: Array
    highs: Array
    breaks: Array


class Emitted(NamedTuple):
    """For each label on the best path."""

    frames: Array
    durations: Array
    log_probs: Array
    regrets: Array
    """How far it is behind the best token of its node."""


def _predictions(model: ParakeetTransducer, labels: Tensor) -> Iterator[Tensor]:
    """The predictor's output before each label, some thousands at a time."""
    length = min(CONTEXT_LABELS + CHUNK_LABELS, len(labels))
    starts = torch.arange(0, len(labels) - CONTEXT_LABELS * (len(labels) > length), CHUNK_LABELS)
    for some in starts[: 1 if len(labels) == length else None].split(CHUNKS_AT_ONCE):
        places = some[:, None] + torch.arange(length)
        is_new = (places < len(labels)) & ((places >= some[:, None] + CONTEXT_LABELS) | (some[:, None] == 0))
        outputs = model.predict(labels[places.clamp(max=len(labels) - 1)].to(model.device))[:, :-1]
        yield outputs[is_new.to(model.device)]


def _node_scores(model: ParakeetTransducer, frames: Tensor, predictions: Tensor, labels: Tensor) -> Tensor:
    """For each node, the log-probabilities of the blank, its label, its best token, and then each duration."""
    logits, columns = model.join(frames, predictions), len(model.vocabulary.names)
    tokens, durations = logits[:, :columns], logits[:, columns:]
    picked = tokens[:, model.vocabulary.blank], tokens.gather(1, labels[:, None])[:, 0], tokens.amax(1)
    return torch.cat([torch.stack(picked, 1) - logsumexp(tokens)[:, None], durations.log_softmax(1)], 1)


@torch.no_grad()
def best_path(model: ParakeetTransducer, frames: Tensor, band: Band) -> Emitted | None:
    """The joiner runs only on the band's nodes, and only a few numbers of each are kept."""
    firsts = np.where(band.breaks, band.lows, np.roll(band.lows, 1))
    counts = band.highs + 1 - firsts
    offsets, positions = np.append(0, counts.cumsum()), np.repeat(np.arange(len(counts)), counts)
    times = np.arange(offsets[-1]) - (offsets[:-1] - firsts)[positions]
    nodes = torch.from_numpy(np.stack([times, positions, band.labels[positions]])).to(model.device)
    table, done = frames.new_empty((len(times), 3 + len(model.durations))), 0
    size = max(MAX_LOGITS // len(model.vocabulary.names), 1)
    for predictions in _predictions(model, torch.from_numpy(band.labels)):
        end = offsets[done + len(predictions)]
        for part in (slice(at, min(at + size, end)) for at in range(offsets[done], end, size)):
            t, u, labels = nodes[:, part]
            table[part] = _node_scores(model, frames[t], predictions[u - done], labels)
        done += len(predictions)

    scores, steps = table.cpu().numpy(), np.array(steps_of((), model.durations))
    weights = scores[:, steps[:, 1]] + (scores[:, 3 + steps[:, 3]] if model.durations else 0)
    weights[np.ix_(band.breaks[positions], steps[:, 1] == 0)] = 0
    weights[np.ix_(times < band.lows[positions], steps[:, 1] == 1)] = -np.inf
    emitted = np.zeros((len(counts), 2), np.int64)
    if not kernels.on_host("transducer.cpu_band").best_path(
        np.ascontiguousarray(weights), steps, offsets, firsts, emitted
    ):
        return None
    node, step = emitted.T
    return Emitted(times[node], steps[step, 0], scores[node, 1], scores[node, 2] - scores[node, 1])


def _spread(wanted: Array, gaps: Array | int) -> Array:
    """The same places, pushed later as far as it takes to keep each so far after the one before."""
    least = np.broadcast_to(gaps, wanted.shape).cumsum()
    spread: Array = np.maximum.accumulate(wanted - least) + least
    return spread


@dataclasses.dataclass
class _Recognized:
    word: Heard
    tokens: list[int]
    frames: list[int]
    letters: list[int]


class Lattice:
    """One recording's frames, with the greedy hypothesis of each of its windows."""

    def __init__(
        self, model: ParakeetTransducer, frames: Tensor, found: Sequence[TimedHypothesis], letters: LetterTokenizer
    ) -> None:
        self._model, self._frames, self._letters, self._words = model, frames, letters, list[_Recognized]()
        for window in found:
            passed = 0
            for word in heard_words(window):
                own, passed = slice(passed, word.positions[-1] + 1), word.positions[-1] + 1
                if spelled := letters.tokenize(word.text):
                    self._words.append(_Recognized(word, window.tokens[own], window.frames[own], spelled))
        self._path, self._owners = self._lay_out()
        """For each subframe: its letter, and the word that this belongs to or −1."""

    def _lay_out(self) -> tuple[Array, Array]:
        """Each word's letters, and a separator, share its frames."""
        path, owners = np.zeros(total := SUBFRAMES * len(self._frames), np.int64), np.full(total, -1)
        if self._words:
            letters = np.concatenate([[*each.letters, 1] for each in self._words])
            starts, ends, counts = np.array([(w.word.start, w.word.end, len(w.letters) + 1) for w in self._words]).T
            words = np.repeat(np.arange(len(counts)), counts)
            shares = (np.arange(len(words)) - (counts.cumsum() - counts)[words]) / counts[words]
            wanted = (SUBFRAMES * (starts[words] + shares * (ends - starts)[words])).astype(np.int64)
            gaps = 1 + (np.diff(letters, prepend=0) == 0)
            places = np.minimum(_spread(wanted, gaps), total - 1 - gaps.sum() + gaps.cumsum())
            kept = places >= 0
            path[places[kept]], owners[places[kept]] = letters[kept], np.where(letters == 1, -1, words)[kept]
        return path, owners

    def letter_scores(self) -> Tensor:
        path = torch.from_numpy(self._path).to(self._frames.device)
        scores = self._frames.new_full((len(path), len(self._letters.vocabulary.names)), -MISMATCH_COST)
        return scores.scatter_(1, path[:, None], 0.0)

    def _tokens_of(self, path: WordPath) -> list[tuple[int, int, int]]:
        """Each with its first and last possible frame. What was recognised is spelled as the model spelled it."""
        first, end, seconds = path.spans[0].start, path.spans[-1].end, self._model.frame_seconds
        heard = [self._words[i] for i in dict.fromkeys(self._owners[first:end].tolist()) if i >= 0]
        if [letter for each in heard for letter in (1, *each.letters)][1:] == list(path.chosen.labels):
            pairs = (pair for each in heard for pair in zip(each.tokens, each.frames, strict=True))
            return [(token, t - (reach := round(SURE_SECONDS / seconds)), t + reach) for token, t in pairs]
        # Any other word takes the letter case and the punctuation of what was recognised in its place.
        text, pieces = path.chosen.text, self._model.vocabulary.pieces
        if text.isupper() and not (heard and len(heard[0].word.text) > 1 and heard[0].word.text.isupper()):
            text = text.lower()
        if heard and heard[0].word.text[:1].isupper():
            text = text[:1].upper() + text[1:]
        tokens = self._model.tokenizer.tokenize(text, path.word.after_space) or []
        if tokens and heard:
            tokens += [*itertools.takewhile(lambda token: not is_spoken(pieces[token]), heard[-1].tokens[::-1])][::-1]
        reach = round(UNSURE_SECONDS / seconds)
        return [(token, first // SUBFRAMES - reach, end // SUBFRAMES + reach) for token in tokens]

    def _band(self, words: list[WordPath], tokens: list[list[tuple[int, int, int]]]) -> Band:
        labels, lows, highs = np.array(list(itertools.chain(*tokens))).T
        firsts = np.cumsum([0, *map(len, tokens[:-1])])
        # Speech that is no word's, between two words, is a wall for both.
        ends, starts = np.array([(path.spans[-1].end, path.spans[0].start) for path in words]).T
        speech = np.flatnonzero(self._owners >= 0)
        after, before = np.searchsorted(speech, np.append(0, ends)), np.searchsorted(speech, [*starts, len(self._path)])
        walls, edges = np.flatnonzero(before - after > 1), np.append(firsts, len(labels))
        left, right = walls[walls > 0], walls[walls < len(words)]
        highs[edges[left] - 1] = np.minimum(highs[edges[left] - 1], speech[after[left]] // SUBFRAMES)
        lows[edges[right]] = np.maximum(lows[edges[right]], speech[before[right] - 1] // SUBFRAMES)
        lows = np.maximum.accumulate(lows.clip(0, len(self._frames) - 1))
        highs = np.maximum(np.minimum.accumulate(highs.clip(0, len(self._frames) - 1)[::-1])[::-1], lows)
        breaks = lows - np.roll(highs, 1) > BREAK_SECONDS / self._model.frame_seconds
        breaks[[0, *edges[right]]] = True
        return Band(np.ascontiguousarray(labels), lows, highs, breaks)

    def refine(self, scorer: Scorer) -> None:
        """Replace the letters of each word that was placed by the model's tokens on the lattice's best path."""
        placed = [path for line in scorer.lines for path in line if path.spans]
        tokens = [[] if path.chosen is WILDCARD else self._tokens_of(path) for path in placed]
        regrets, pieces = np.zeros(len(self._path) + 1), self._model.vocabulary.pieces
        rows: Iterator[tuple[Any, ...]] = iter(())
        if any(tokens):
            band = self._band(list(itertools.compress(placed, tokens)), list(filter(None, tokens)))
            if (found := best_path(self._model, self._frames, band)) is None:
                raise ValueError("the text has more tokens than the model can emit in this audio")
            starts, ends = SUBFRAMES * found.frames, SUBFRAMES * (found.frames + found.durations.clip(1))
            columns = band.labels, starts, ends, np.exp(found.log_probs), found.regrets
            rows = zip(*(column.tolist() for column in columns), strict=True)
        flat: list[tuple[Any, ...]] = []
        for path, own in zip(placed, tokens, strict=True):
            if not (spoken := [row for row in itertools.islice(rows, len(own)) if is_spoken(pieces[row[0]])]):
                path.chosen, spoken = WILDCARD, [(0, path.spans[0].start, path.spans[-1].end, 0.0, 0.0)]
            flat += [(path, *row) for row in spoken]
            path.spans = []
        # Tokens of one frame take its subframes in turn.
        starts = _spread(np.array([row[2] for row in flat], np.int64), 1)
        starts = np.minimum(starts, len(self._path) - np.arange(len(flat), 0, -1)).clip(0)
        limits = [*starts[1:].tolist(), len(self._path)]
        for (path, token, _, end, score, regret), start, limit in zip(flat, starts.tolist(), limits, strict=False):
            path.spans = [*path.spans, TokenSpan(token, start, max(min(end, limit), start + 1), score)]
            regrets[start + 1] += regret
        scorer.vocabulary, scorer.regrets = self._model.vocabulary, regrets.cumsum().tolist()
