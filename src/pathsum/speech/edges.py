"""From the frames at which a model emits tokens to the times at which their sounds begin and end.

A model marks a sound with a spike somewhere inside it. So an edge is sought near the spikes, at every step of the
recording's envelope. Its posterior is a prior around its usual place, times how well the spectrum's change there
fits the two sounds that meet. Beside a pause the level must fit as well; that posterior is skewed, so its median is
taken, and elsewhere the mean.

The constants were fitted on the tuning voices of benchmarks/edges.py.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from pathsum.speech.envelope import Envelope
from pathsum.speech.results import Word
from pathsum.speech.text.sounds import Sound, outer_sounds

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
_LogPosterior = Callable[[slice, Ints, Floats], Floats]
"""From some of the edges, and for each a row of steps and their times."""
AnyWord = TypeVar("AnyWord", bound=Word)

MIN_SECONDS = 0.01
"""No token is shorter."""
MIN_PAUSE, CLOSURE = 0.06, 0.04
"""A shorter silence is no pause. Before a stop it must be so much longer, for the lips' or the tongue's closure."""
MIN_PAUSE_IN_WORD = 0.3
_MAX_SHARE = 0.12
"""More of the time between two spikes than this goes to the earlier sound, which is being held."""
_SLACK = 0.104
"""A pause is sought even where the spikes leave so much too little room for one."""
_MEETING_STEPS, _END_STEPS, _START_STEPS = np.arange(-15, 16), np.arange(-18, 43), np.arange(-28, 13)
"""Where each kind of edge is sought, from its usual place."""
_BLOCK, _NEVER = 1024, -1e3

_SPECTRA = np.array(
    [
        [0, 0, 0],
        [0, -1, -0.5],
        [-1.1, -2.6, -1],
        [-3, -2.7, 0.5],
        [-4, -1.6, 2.8],
        [-2.7, -1.8, 1.4],
        [-1.5, -1.3, 0.4],
    ],
    np.float32,
)
"""For each `Sound`, how strong its three bands are beside a vowel's."""
_BACKGROUND_MARGIN, _SPEECH_RANGE = 10**0.6, 10 ** -np.array([[3.5], [3.95], [4.4]], np.float32)
"""A band holds speech if it is 6 dB above its background, and within 35 to 44 dB of the loudest sound nearby."""
_DYNAMIC_RANGE = 10**-4.7


class Timing(NamedTuple):
    """Where a kind of model leaves edges beside its spikes, and how surely. All but `share` are seconds."""

    share: float
    """Of the frames between two sounds that meet, the later one's."""
    lag: float
    spread: float
    lead: float
    """From a pause to the first spike."""
    lead_spread: float
    tail: float
    """From the last spike to a pause."""
    tail_spread: float
    doubt: float
    """How much longer a pause must be, if only the spikes tell of it."""

    @staticmethod
    def of(frame_seconds: float, has_durations: bool = False) -> "Timing":
        """Between those of the models that were measured, by the length of a frame."""
        if has_durations:
            return _TDT
        pairs = zip(_WAV2VEC2, _PARAKEET, strict=True)
        return Timing(*(float(np.interp(frame_seconds, (0.02, 0.08), pair)) for pair in pairs))


_WAV2VEC2 = Timing(0.58, 0.005, 0.026, 0.02, 0.02, 0.085, 0.02, 0.02)
_PARAKEET = Timing(0.25, 0.055, 0.04, 0.01, 0.04, 0.085, 0.045, 0.2)
_TDT = Timing(0.4, 0.02, 0.05, -0.04, 0.04, 0.02, 0.02, 0.2)


def _nearby(values: Floats, extreme: np.ufunc) -> Floats:
    """Each row's minimum or maximum within about a second, by blocks of 25 steps."""
    blocks = extreme.reduceat(values, np.arange(0, values.shape[1], 25), axis=1)
    around = (np.arange(blocks.shape[1]) + np.arange(-4, 5)[:, None]).clip(0, blocks.shape[1] - 1)
    found: Floats = extreme.reduce(blocks[:, around], axis=1).repeat(25, axis=1)[:, : values.shape[1]]
    return found


def _padded(values: Floats, before: int, after: int) -> Floats:
    return np.concatenate([values[:, :1]] * before + [values] + [values[:, -1:]] * after, axis=1)


class _Evidence:
    """What the sound says of an edge at the start of each step. Only ratios of powers count, so gain does not."""

    def __init__(self, powers: Floats, step_seconds: float) -> None:
        self.step, powers = step_seconds, np.fmin(powers, 1e30).clip(1e-20)
        wide = _padded(powers, 1, 1)
        smooth = (wide[:, :-2] + powers + wide[:, 2:]) / 3
        peak, background = _nearby(smooth.sum(0, keepdims=True), np.maximum), _nearby(smooth, np.minimum)

        # Beyond the recording there is only its background, so a sound that is cut off ends there.
        powers = np.concatenate([background[:, [0, 0]], powers, background[:, [-1] * 4]], axis=1)
        peak, background = _padded(peak, 2, 4), _padded(background, 2, 4)
        levels = np.log10(powers + peak * _DYNAMIC_RANGE)
        change = (levels[:, 2:-1] + levels[:, 3:] - levels[:, 1:-2] - levels[:, :-3]) / 2
        size = np.sqrt(np.square(change).mean(0))
        self.direction, self.abruptness = change / (0.25 + size), np.log(0.1 + size)
        self.rise = self.direction.mean(0)

        excess = np.log10((powers / (peak * _SPEECH_RANGE + background * _BACKGROUND_MARGIN)).max(0))
        self.speech_before = np.append(0, (excess[2:-2] / 0.7).clip(-1, 1).cumsum(dtype=np.float64))
        """The steps of speech so far, less those of silence."""

    def _posteriors(
        self, usual: Floats, offsets: Ints, log_posterior: _LogPosterior
    ) -> Iterator[tuple[Floats, Floats]]:
        """For a block of edges at a time: a row of times for each, and their probabilities."""
        for some in (slice(first, first + _BLOCK) for first in range(0, max(len(usual), 1), _BLOCK)):
            steps = np.rint(usual[some, None] / self.step).astype(int) + offsets
            scores = log_posterior(some, steps.clip(0, len(self.rise) - 1), times := steps * self.step)
            weights = np.exp(scores - scores.max(1, keepdims=True), dtype=np.float32)
            yield times, weights / weights.sum(1, keepdims=True)

    def _mean(self, usual: Floats, offsets: Ints, log_posterior: _LogPosterior) -> Floats:
        blocks = self._posteriors(usual, offsets, log_posterior)
        return np.concatenate([times[:, -offsets[0]] + self.step * (probs * offsets).sum(1) for times, probs in blocks])

    def _median(self, usual: Floats, offsets: Ints, log_posterior: _LogPosterior) -> Floats:
        """Each step counts by how much of it lies in the first half of the probability."""
        found = []
        for times, probs in self._posteriors(usual, offsets, log_posterior):
            shares = ((0.5 - probs.cumsum(1)) / np.maximum(probs, 1e-30) + 1).clip(0, 1)
            found.append(times[:, 0] + self.step * (shares.sum(1) - 0.5))
        return np.concatenate(found)

    def meetings(self, usual: Floats, spread: Floats, before: Ints, after: Ints) -> Floats:
        """Where one sound turns into the next. Words more often begin with a fall of the level than with a rise."""
        expected = _SPECTRA[after] - _SPECTRA[before] - np.float32(0.2)

        def log_posterior(some: slice, steps: Ints, times: Floats) -> Floats:
            fit = sum(band.take(steps) * own[some, None] for band, own in zip(self.direction, expected.T, strict=True))
            prior = -0.5 * np.square((times - usual[some, None]) / spread[some, None])
            scores: Floats = prior + fit + self.abruptness.take(steps)
            return scores

        return self._mean(usual, _MEETING_STEPS, log_posterior)

    def ends(self, usual: Floats, limits: Floats, spread: float) -> Floats:
        """Where speech gives way to a pause. The prior's tails are heavy, so a sound may be held."""

        def log_posterior(some: slice, steps: Ints, times: Floats) -> Floats:
            prior = -8 * np.log1p(abs(times - usual[some, None]) / (8 * spread))
            fit: Floats = 0.25 * self.speech_before[steps] - 2.75 * self.rise[steps] + 0.8 * self.abruptness[steps]
            return np.where(times > limits[some, None], _NEVER, prior) + fit

        return self._median(usual, _END_STEPS, log_posterior)

    def starts(self, usual: Floats, limits: Floats, spread: float) -> Floats:
        def log_posterior(some: slice, steps: Ints, times: Floats) -> Floats:
            prior = -abs(times - usual[some, None]) / spread
            fit: Floats = -0.55 * self.speech_before[steps] + 2 * self.rise[steps] + 0.8 * self.abruptness[steps]
            return np.where(times < limits[some, None], _NEVER, prior) + fit

        return self._median(usual, _START_STEPS, log_posterior)


def _in_order(edges: Floats, seconds: float) -> Floats:
    """Edges that crossed meet halfway. Every span keeps some length, inside the recording."""
    shortest = min(MIN_SECONDS, seconds / len(edges))
    reserved = shortest * (np.arange(1, edges.size + 1) // 2)
    free = edges.ravel() - reserved
    free = (np.maximum.accumulate(free) + np.minimum.accumulate(free[::-1])[::-1]) / 2
    ordered: Floats = free.round(3).clip(0, seconds - reserved[-1]) + reserved
    return ordered.reshape(-1, 2)


@dataclasses.dataclass(frozen=True)
class EdgeRefiner:
    """For one recording, which lasts `seconds` from `start` on the player's clock.

    Without an envelope, each edge goes to its usual place.
    """

    timing: Timing
    start: float
    seconds: float
    envelope: Envelope | None = None
    is_english: bool = True
    """Whether words are spelled as in English, with silent letters."""

    def refine(self, spikes: Floats, sounds: Ints, starts_word: NDArray[np.bool_]) -> Floats:
        """The start and end of each of N tokens or words, which hold all the speech and are in order.

        Args:
            spikes: N×2, the times of their frames.
            sounds: N×2, the first and last `Sound` of each.
            starts_word: N.
        """
        if not len(spikes):
            return spikes
        timing, (firsts, lasts) = self.timing, (spikes - self.start).T
        between = np.maximum(firsts[1:] - lasts[:-1], 0)
        meetings = firsts[1:] - np.minimum(timing.share * between, _MAX_SHARE) - timing.lag
        starts, ends = firsts - timing.lead, lasts + timing.tail
        min_pause = np.where(starts_word[1:], MIN_PAUSE, MIN_PAUSE_IN_WORD) + CLOSURE * (sounds[1:, 0] == Sound.STOP)
        if self.envelope is None or not (powers := self.envelope.powers).size:
            min_pause += timing.doubt
        else:
            evidence = _Evidence(powers, self.envelope.step_seconds)
            spread = timing.spread + 0.08 * np.minimum(between, 0.5)
            meetings = evidence.meetings(meetings, spread, sounds[:-1, 1], sounds[1:, 0])
            apart = np.flatnonzero(starts[1:] - ends[:-1] > min_pause - _SLACK)
            left, right = np.append(apart, len(spikes) - 1), np.append(0, apart + 1)
            ends[left] = evidence.ends(ends[left], np.append(firsts[apart + 1], np.inf), timing.tail_spread)
            starts[right] = evidence.starts(starts[right], np.append(-np.inf, lasts[apart]), timing.lead_spread)
        meet = starts[1:] - ends[:-1] < min_pause
        ends[:-1][meet] = starts[1:][meet] = meetings[meet]
        return (self.start + _in_order(np.stack([starts, ends], 1), self.seconds)).round(6)

    def refine_words(self, words: Sequence[AnyWord]) -> tuple[AnyWord, ...]:
        """The words of a transcript, with the times of their sounds in place of those of their frames."""
        spikes = np.array([(word.start, word.end) for word in words])
        sounds = np.array([outer_sounds(word.word, self.is_english) for word in words])
        edges = self.refine(spikes, sounds, np.ones(len(words), bool)).tolist()
        return tuple(dataclasses.replace(word, start=a, end=b) for word, (a, b) in zip(words, edges, strict=True))
