"""A live stream through Parakeet, by local agreement.

Parakeet drops and repeats words in short sliding windows. So each second the utterance so far is transcribed anew,
and a word is stable once two passes agree on it. Utterances are kept short by ending them between sentences.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from pathsum.speech import wer, windows
from pathsum.speech.audio import Audio, Samples
from pathsum.speech.results import HeardWord
from pathsum.speech.transcripts import Transcript, Update, ends_sentence

STEP_SECONDS, RIGHT_CONTEXT_SECONDS = 1.0, 0.5
JITTER_SECONDS = 0.4
"""How far a word may move from one pass to the next."""
SILENCE_SECONDS, EMPTY_SECONDS = 2.0, 5.0
"""An utterance ends after so much silence, or after so long without a word."""
SHORTEST, LONG, LONGEST, PAUSE_SECONDS = 4.0, 12.0, 20.0, 0.2
"""Past these lengths it ends with a sentence, at any pause, and at any word."""


def _after(said: Sequence[HeardWord], words: Sequence[HeardWord]) -> list[HeardWord]:
    """A new pass's words that follow those already out. Times shift from pass to pass, so the text tells first."""
    if not said:
        return list(words)
    old, new, end = [wer.plain_words(w.word) for w in said], [wer.plain_words(w.word) for w in words], said[-1].end
    near = range(
        sum(w.end < end - JITTER_SECONDS for w in words), sum(w.start < end + JITTER_SECONDS for w in words) + 1
    )
    reference = list(itertools.chain(*old))

    def cost(count: int) -> tuple[int, float]:
        return wer.word_errors(reference, list(itertools.chain(*new[:count]))), abs(
            words[count - 1].end - end
        ) if count else end

    rest = words[min(near, key=cost) :]
    return [dataclasses.replace(w, start=max(w.start, end), end=max(w.end, end)) for w in rest]


def _agreed(words: Sequence[HeardWord], earlier: Sequence[HeardWord], until: float) -> int:
    pairs = zip(words, earlier, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0].word == pair[1].word and pair[0].end <= until, pairs)))


def _endpoint(
    words: Sequence[HeardWord], stable: int, start: float, spoke: float, now: float
) -> tuple[int, float, float] | None:
    """How many new words the utterance keeps, and the times between which it ends. Its last word ended at `spoke`."""
    for count, (word, following) in enumerate(itertools.pairwise(words[: stable + 1]), 1):
        length, is_pause = word.end - start, following.start - word.end >= PAUSE_SECONDS
        if length >= (SHORTEST if ends_sentence(word.word, following.word) else LONG if is_pause else LONGEST):
            return count, word.end, following.start
    if now - spoke >= (SILENCE_SECONDS if spoke > start else EMPTY_SECONDS):
        return len(words), max(spoke, now - SILENCE_SECONDS), now - RIGHT_CONTEXT_SECONDS
    if now - start > LONGEST + STEP_SECONDS:
        count = sum(word.end <= now - STEP_SECONDS for word in words)
        return count, (at := words[count - 1].end if count else max(now - STEP_SECONDS, start)), at
    return None


def transcribe_stream(
    transcribe: Callable[[Audio], Transcript], pieces: Iterable[Samples], rate: int, hop: int
) -> Iterator[Update]:
    """An update for about each second of the audio, and one at its end."""
    buffer, step, seen = windows.Buffer(pieces, hop), round(STEP_SECONDS * rate), 0
    said, earlier, is_last = list[HeardWord](), list[HeardWord](), False
    while not is_last:
        samples, start = buffer.peek(seen + step), buffer.first * hop / rate
        is_last, seen, now = len(samples) < seen + step, len(samples), start + len(samples) / rate
        found = transcribe(Audio("the stream", samples, start, seen / rate))
        if not (words := _after(said, found.words)) and earlier and not is_last:
            earlier = []  # A pass that loses words is no sign of silence.
            continue
        stable = _agreed(words, earlier, now - RIGHT_CONTEXT_SECONDS)
        spoke = max([start, *(word.end for word in said + words)])
        end = (len(words), now, now) if is_last else _endpoint(words, stable, start, spoke, now)
        # The last word waits for the next, since an utterance can end only after a word that is not yet out.
        count = min(stable, max(len(words) - 1, 0)) if end is None else end[0]
        said, earlier, ended = said + words[:count], words[count:], None
        if end is not None:
            frames = windows.quietest_frame(samples, hop, *(round((time - start) * rate / hop) for time in end[1:]))
            whole = Audio("the stream", samples[: frames * hop], start, frames * hop / rate)
            others = found.nbest and transcribe(whole).nbest
            buffer.drop(frames)
            ended, said, seen = Transcript(tuple(said), nbest=others, start=start, end=end[2]), [], seen - frames * hop
        yield Update(tuple(word.word for word in words[:count]), ended)
