"""Word errors of real models on the shared clips, and a stream's delay: python -m benchmarks.recognition"""

import argparse

import numpy as np
import torch

from benchmarks.decoding import SHARED
from pathsum import speech
from pathsum.speech import streaming, wer
from pathsum.speech.models import hub

RATE, PIECE_SECONDS = 16_000, 0.1
CASES = ["singly", "joined", "shuffled", "stream"]


def clips(step):
    """Each clip's samples and words."""
    lines = [line.split(maxsplit=1) for line in (SHARED / "speech" / "text").read_text().splitlines()[::step]]
    return [(speech.read_audio(SHARED / "speech" / "audio" / f"{name}.flac", RATE), text) for name, text in lines]


def rate(references, texts):
    references = list(map(wer.plain_words, references))
    errors, words = sum(map(wer.word_errors, references, map(wer.plain_words, texts))), sum(map(len, references))
    return f"{100 * errors / words:.1f} % ({errors} of {words})"


def streamed(transcriber, samples):
    """The text, and for each word the audio that had come after its end when it was printed."""
    size, fed, printed, words = round(PIECE_SECONDS * RATE), [0], [], []

    def pieces():
        for at in range(0, len(samples), size):
            fed[0] = min(at + size, len(samples)) / RATE
            yield samples[at : at + size]

    for update in streaming.transcribe_stream(transcriber._recognizer, pieces()):
        printed += fed * len(update.words)
        words += update.ended.words if update.ended else ()
    return " ".join(word.word for word in words), np.subtract(printed, [word.end for word in words])


def measured(transcriber, case, given):
    if case == "shuffled":  # So that the speaker changes at nearly every clip.
        given = [given[i] for i in np.random.default_rng(0).permutation(len(given))]
    parts, texts = zip(*given, strict=True)
    if case == "singly":
        return rate(texts, [each.text for each in transcriber.transcribe_many(parts, sample_rate=RATE)])
    if case != "stream":
        return rate([" ".join(texts)], [transcriber.transcribe(np.concatenate(parts), sample_rate=RATE).text])
    text, delays = streamed(transcriber, np.concatenate(parts))
    median, late = np.percentile(delays, [50, 95])
    return f"{rate([' '.join(texts)], [text])}; delay {median:.1f} s, and {late:.1f} s for one word in twenty"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.recognition", description=__doc__)
    parser.add_argument("--model", action="append", help="by default those of `transcribe` and `align`")
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--every", metavar="N", type=int, default=1, help="take only one clip in N")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    for name in options.model or [hub.DEFAULT_RECOGNIZER, hub.DEFAULT_CTC_MODEL]:
        transcriber = speech.Transcriber(name, dtype=options.dtype and getattr(torch, options.dtype))
        for case in options.case or CASES:
            print(f"{name}, {case}: {measured(transcriber, case, clips(options.every))}", flush=True)


if __name__ == "__main__":
    main()
