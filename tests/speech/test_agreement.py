"""A stream through a recogniser that changes its mind."""

import numpy as np
import pytest

speech = pytest.importorskip("pathsum.speech", exc_type=ImportError)
agreement, RATE = pytest.importorskip("pathsum.speech.agreement"), 1000


@pytest.mark.parametrize("text", ["One two two three. Four five six seven eight nine ten, eleven twelve. ", "on and "])
@pytest.mark.parametrize("seed", range(5))
def test_each_word_comes_once_and_soon_whatever_the_passes_say(text, seed):
    """Times shift, a word at the very end is misheard, and now and then a pass hears nothing."""
    random, lengths, fed = np.random.default_rng(seed), [], [0]
    true = [(word, 0.4 * i + 30 * (i >= 100)) for i, word in enumerate((text * 99).split()[:150])]

    def transcribe(audio):
        lengths.append(audio.seconds)
        end, shift = audio.start + audio.seconds, random.uniform(-0.1, 0.1)
        heard = [(word if at + 0.6 < end else "uh", at + shift) for word, at in true if audio.start <= at + 0.15 < end]
        words = tuple(speech.HeardWord(word, at, at + 0.3, 1.0) for word, at in heard)
        return speech.Transcript(words * (len(lengths) % 17 != 5))

    def pieces():
        for second in range(93):
            fed[0] = second + 1
            yield np.float32([any(0 <= second + i / 50 - at < 0.3 for _, at in true) for i in range(50)]).repeat(20)

    printed, ended = [], []
    for words, utterance in agreement.transcribe_stream(transcribe, pieces(), RATE, 20):
        printed += [(word, fed[0]) for word in words]
        ended += utterance.words if utterance else ()
    assert [word for word, _ in printed] == [word.word for word in ended] == [word for word, _ in true]
    assert max(when - at for (_, when), (_, at) in zip(printed, true, strict=True)) < 5
    assert max(lengths) <= 23
