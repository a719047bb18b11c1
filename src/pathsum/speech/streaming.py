"""Transcribing audio while it arrives."""

import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from pathsum.speech import agreement, audio, decoding, windows
from pathsum.speech.audio import Samples
from pathsum.speech.envelope import Envelope
from pathsum.speech.models.base import Model
from pathsum.speech.transcriber import Boost, Recognizer
from pathsum.speech.transcripts import Transcript, Update
from pathsum.wfst import Decoder, EndpointRule
from pathsum.wfst.partials import KALDI_RULES

CHUNK_SECONDS, LEFT_CONTEXT_SECONDS, RIGHT_CONTEXT_SECONDS = 1.0, 3.0, 1.0
RULES = (*KALDI_RULES[:-1], EndpointRule(silence=0.3, length=20), EndpointRule(length=120, needs_speech=False))
"""Kaldi's, but a long utterance ends at a short pause rather than inside a word."""
_FILE_HEADS = (b"RIFF", b"fLaC", b"OggS", b"ID3")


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


class _GraphUtterance:
    """From one endpoint to the next."""

    def __init__(self, model: Model, decoder: Decoder, boost: Any) -> None:
        self.model, self.decoder, self.stream = model, decoder, decoder.open(boost=boost)
        self.chunks = [torch.zeros(0, model.width, device=model.device)]

    def advance(self, chunk: Tensor) -> tuple[tuple[str, ...], bool]:
        """Returns the words that can no longer change, and whether this is an endpoint."""
        self.chunks.append(chunk)
        partials = self.decoder.advance([self.stream], chunk[None])
        return partials[0].spellings[: partials[0].stable], partials.endpoints(self.model.frame_seconds, RULES)[0]

    def finish(self, clock: decoding.Clock) -> Transcript:
        emissions = decoding.Emissions(torch.cat(self.chunks), self.model.vocabulary, *clock)
        return decoding.graph_transcript(emissions, self.decoder.graph, self.stream.finish(), "the stream")


class _Utterance:
    """The same without a graph. A word is stable once every hypothesis has it, and has ended it."""

    def __init__(self, model: Model, decoder: Any, boost: Any, nbest: int | None) -> None:
        self.model, self.stream, self.nbest, self.frames = model, decoder.open(boost=boost), nbest, 0

    def advance(self, chunk: Tensor) -> tuple[tuple[str, ...], bool]:
        (found,), vocabulary = self.stream.advance(chunk[None]), self.model.vocabulary
        self.frames += len(chunk)
        columns = map(set, zip(*(each.tokens for each in found), strict=False))
        shared = [column.pop() for column in itertools.takewhile(lambda column: len(column) == 1, columns)]
        words = vocabulary.split_words(shared)
        words = words[: None if decoding.has_ended(vocabulary, shared, words) else -1]
        last = max((word.end for word in decoding.heard_words(found[0])), default=0)
        length, silence = (round((self.frames - frame) * self.model.frame_seconds, 6) for frame in (0, last))
        # Only a graph tells how likely the sentence's end is.
        rules = (rule for rule in RULES if rule.final_cost == np.inf and (last or not rule.needs_speech))
        is_endpoint = any(max(silence, 0) >= rule.silence and length >= rule.length for rule in rules)
        return tuple(vocabulary.decode(shared[i] for i in word) for word in words), is_endpoint

    def finish(self, clock: decoding.Clock) -> Transcript:
        (found,) = self.stream.finish()
        return decoding.transcript_of(list(decoding.heard_words(found[0])), [found], clock, self.nbest)


def transcribe_stream(
    recognizer: Recognizer, pieces: Iterable[Samples], boost: Boost | None = None, nbest: int | None = None
) -> Iterator[Update]:
    """An update for each second of the audio, and one at its end."""

    def transcribe(sound: audio.Audio) -> Transcript:
        ((_, found),) = recognizer.run([[recognizer.job(None, audio.from_memory(sound))]], boost, nbest)
        if isinstance(found, Exception):
            raise found
        return found

    if (model := recognizer.model).needs_utterances and recognizer.graph_decoder is None:
        return agreement.transcribe_stream(transcribe, pieces, model.sample_rate, model.hop)
    return _in_sliding_windows(recognizer, pieces, boost, nbest)


def _in_sliding_windows(
    recognizer: Recognizer, pieces: Iterable[Samples], boost: Boost | None, nbest: int | None
) -> Iterator[Update]:
    """One search follows a CTC model's frames from one endpoint to the next."""
    model, (decoder, phrases) = recognizer.model, recognizer.decoder_for(boost, nbest)

    def begin() -> _GraphUtterance | _Utterance:
        has_graph = isinstance(decoder, Decoder)
        return _GraphUtterance(model, decoder, phrases) if has_graph else _Utterance(model, decoder, phrases, nbest)

    def finish() -> Update:
        whole = utterance.finish(decoding.Clock(model.frame_seconds, start := first * model.frame_seconds))
        whole = recognizer.refined(whole, start, envelope.seconds, envelope)
        return Update(tuple(word.word for word in whole.words[reported:]), whole)

    utterance, envelope, first, reported = begin(), Envelope(model.sample_rate), 0, 0
    seconds = CHUNK_SECONDS, LEFT_CONTEXT_SECONDS, RIGHT_CONTEXT_SECONDS
    for window, new in windows.sliding(pieces, model.sample_rate, model.hop, *seconds):
        chunk = model.forward([window.samples])[0][new]
        envelope.add(window.samples[new.start * model.hop :][: len(chunk) * model.hop])
        stable, is_endpoint = utterance.advance(chunk)
        if is_endpoint:
            yield finish()
            utterance, first, reported = begin(), window.first + new.start + len(chunk), 0
            envelope = Envelope(model.sample_rate)
        else:
            yield Update(stable[reported:], None)
            reported = max(len(stable), reported)
    yield finish()
