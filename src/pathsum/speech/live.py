"""Transcribing audio while it arrives."""

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor

from pathsum.speech import transcript
from pathsum.speech.audio import Samples
from pathsum.speech.model import SHORTEST_SECONDS, AcousticModel
from pathsum.speech.transcriber import Transcriber
from pathsum.speech.transcript import Transcript
from pathsum.wfst import EndpointRule
from pathsum.wfst.boosts import Bonuses
from pathsum.wfst.partials import KALDI_RULES

STEP_SECONDS, SECONDS_BEFORE, SECONDS_AFTER = 1.0, 3.0, 1.0
"""The model hears each step with so much audio around it."""
RULES = (*KALDI_RULES[:-1], EndpointRule(silence=0.3, length=20), EndpointRule(length=120, needs_speech=False))
"""Kaldi's, but a long utterance ends at a short pause rather than inside a word."""
_FILE_HEADS = (b"RIFF", b"fLaC", b"OggS", b"ID3")


class Heard(NamedTuple):
    words: tuple[str, ...]
    """Those that have settled since the last report."""
    ended: Transcript | None
    """The whole utterance, if it is over."""


def read_pcm(file: io.BufferedReader, given_rate: int, rate: int) -> Iterator[Samples]:
    """One channel of signed 16-bit little-endian samples, as soon as they come."""
    data, resampler = file.read(4), soxr.ResampleStream(given_rate, rate, 1)
    if data.startswith(_FILE_HEADS):
        raise ValueError(
            "standard input: is an audio file, not bare 16-bit samples: try ffmpeg -i FILE -f s16le -ac 1 -"
        )
    while True:
        data += (piece := file.read1(1 << 16))
        samples = np.frombuffer(data, "<i2", len(data) // 2).astype(np.float32)
        samples /= 32768
        data = data[2 * len(samples) :]
        yield samples if given_rate == rate else resampler.resample_chunk(samples, last=not piece)
        if not piece:
            return


def _scores(model: AcousticModel, pieces: Iterable[Samples]) -> Iterator[Tensor]:
    """Windows start on whole frames, and do not depend on how the samples came."""
    step, before, after = (round(s * model.rate / model.hop) for s in (STEP_SECONDS, SECONDS_BEFORE, SECONDS_AFTER))
    held, lead = np.zeros(0, np.float32), 0
    for piece in pieces:
        held = np.append(held, piece)
        while len(held) >= (size := (lead + step + after) * model.hop):
            yield model.scores(held[:size])[lead : lead + step]
            held, lead = held[max(lead + step - before, 0) * model.hop :], min(lead + step, before)
    if len(held) >= SHORTEST_SECONDS * model.rate:
        yield model.scores(held)[lead:]


class _Utterance:
    """From one endpoint to the next."""

    def __init__(self, transcriber: Transcriber, boost: Bonuses | None, first: int) -> None:
        self.model, self.decoder, self.first = transcriber._model, transcriber._decoder, first
        self.stream = None if self.decoder is None else self.decoder.open(boost=boost)
        self.scores = torch.zeros(0, self.model.columns, device=self.model.device)

    def hear(self, scores: Tensor) -> tuple[tuple[str, ...], bool]:
        """Returns the words that can no longer change, and whether the utterance is over."""
        self.scores = torch.cat([self.scores, scores])
        if self.decoder is not None and self.stream is not None:
            heard = self.decoder.advance([self.stream], scores[None])
            return heard[0].spellings[: heard[0].stable], heard.endpoints(self.model.hop / self.model.rate, RULES)[0]
        words, is_apart = transcript.greedy_words(self.model.speller.tokens, self.scores)
        length, silence = (self.model.seconds(len(self.scores) - end) for end in (0, words[-1][1][1] if words else 0))
        # Without a language model, no rule that asks how likely the sentence's end is can hold.
        rules = (rule for rule in RULES if rule.final_cost == np.inf and (words or not rule.needs_speech))
        is_over = any(silence >= rule.silence and length >= rule.length for rule in rules)
        return tuple(text for text, _ in words[: None if is_apart else -1]), is_over

    def finish(self) -> Transcript:
        if self.decoder is None or self.stream is None:
            return transcript.greedy(self.model, self.scores, self.first)
        found = self.stream.finish()
        return transcript.searched(self.model, self.decoder._graph, found, self.scores, "the stream", self.first)


def listen(transcriber: Transcriber, pieces: Iterable[Samples], boost: Bonuses | None) -> Iterator[Heard]:
    """Report once for each step of the audio, and once at its end."""
    utterance, told = _Utterance(transcriber, boost, 0), 0

    def ended() -> Heard:
        whole = utterance.finish()
        return Heard(tuple(word.word for word in whole.words[told:]), whole)

    for scores in _scores(transcriber._model, pieces):
        stable, is_over = utterance.hear(scores)
        if is_over:
            yield ended()
            utterance, told = _Utterance(transcriber, boost, utterance.first + len(utterance.scores)), 0
        else:
            yield Heard(stable[told:], None)
            told = len(stable)
    yield ended()
