"""Transcribing audio while it arrives."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from torch import Tensor

from pathsum.speech import decoding
from pathsum.speech.audio import Samples
from pathsum.speech.results import Transcript
from pathsum.speech.transcriber import Transcriber
from pathsum.wfst import EndpointRule
from pathsum.wfst.partials import KALDI_RULES

CHUNK_SECONDS, LEFT_CONTEXT_SECONDS, RIGHT_CONTEXT_SECONDS = 1.0, 3.0, 1.0
RULES = (*KALDI_RULES[:-1], EndpointRule(silence=0.3, length=20), EndpointRule(length=120, needs_speech=False))
"""Kaldi's, but a long utterance ends at a short pause rather than inside a word."""
_FILE_HEADS = (b"RIFF", b"fLaC", b"OggS", b"ID3")


class Update(NamedTuple):
    words: tuple[str, ...]
    """Those that have become stable since the last update."""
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


class _Utterance:
    """From one endpoint to the next. `first` is its first frame in the stream."""

    def __init__(self, transcriber: Transcriber, boost: Mapping[Any, float] | None, first: int) -> None:
        self.model, self.decoder, self.first = transcriber.model, transcriber.decoder, first
        self.stream = None if self.decoder is None else self.decoder.open(boost=boost)
        self.log_probs = torch.zeros(0, len(self.model.vocabulary.names), device=self.model.device)

    def advance(self, chunk: Tensor) -> tuple[tuple[str, ...], bool]:
        """Returns the words that can no longer change, and whether this is an endpoint."""
        self.log_probs, frame_seconds = torch.cat([self.log_probs, chunk]), self.model.frame_seconds
        if self.decoder is not None and self.stream is not None:
            partials = self.decoder.advance([self.stream], chunk[None])
            return partials[0].spellings[: partials[0].stable], partials.endpoints(frame_seconds, RULES)[0]
        words, has_ended = decoding.greedy_words(self.model.vocabulary, self.log_probs.argmax(1))
        last = words[-1][1][1] if words else 0
        length, silence = (round((len(self.log_probs) - frame) * frame_seconds, 6) for frame in (0, last))
        # Without a language model, no rule that asks how likely the sentence's end is can hold.
        rules = (rule for rule in RULES if rule.final_cost == np.inf and (words or not rule.needs_speech))
        is_endpoint = any(silence >= rule.silence and length >= rule.length for rule in rules)
        return tuple(text for text, _ in words[: None if has_ended else -1]), is_endpoint

    def finish(self, reported: int) -> Update:
        step = self.model.frame_seconds
        emissions = decoding.Emissions(self.log_probs, self.model.vocabulary, step, self.first * step)
        if self.decoder is None or self.stream is None:
            whole = decoding.greedy_transcript(emissions)
        else:
            whole = decoding.graph_transcript(emissions, self.decoder.graph, self.stream.finish(), "the stream")
        return Update(tuple(word.word for word in whole.words[reported:]), whole)


def transcribe_stream(
    transcriber: Transcriber, pieces: Iterable[Samples], boost: Mapping[Any, float] | None
) -> Iterator[Update]:
    """An update for each chunk of the audio, and one at its end."""
    utterance, reported = _Utterance(transcriber, boost, 0), 0
    for chunk in transcriber.model.chunked(pieces, CHUNK_SECONDS, LEFT_CONTEXT_SECONDS, RIGHT_CONTEXT_SECONDS):
        stable, is_endpoint = utterance.advance(chunk)
        if is_endpoint:
            yield utterance.finish(reported)
            utterance, reported = _Utterance(transcriber, boost, utterance.first + len(utterance.log_probs)), 0
        else:
            yield Update(stable[reported:], None)
            reported = len(stable)
    yield utterance.finish(reported)
