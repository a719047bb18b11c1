"""Speech whose words' edges are known: from synthesisers that state their durations, and from TIMIT's sample."""

import importlib
import itertools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np
import soxr

from benchmarks.decoding import SHARED
from pathsum.speech import read_audio

RATE, SENTENCES, MAX_WORDS = 16_000, 10, 24
SIBILANTS = {"s", "z", "sh", "zh", "ʃ", "ʒ"}
SONORANTS = "aeioulmnrəɐɚɪʊːɹŋ"  # noqa: RUF001
PIPER = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}


class Utterance(NamedTuple):
    samples: np.ndarray
    words: list[str]
    edges: np.ndarray
    """W×2 seconds."""
    phones: list[tuple[str, float, float]]


def sentences(part):
    """The shared clips' texts, with a comma, and so a pause, after one word in seven. Parts 0 to 6 share none."""
    texts = [line.split(maxsplit=1)[1] for line in (SHARED / "speech" / "text").read_text().splitlines()]
    texts += [each["text"] for each in json.loads((SHARED / "speech" / "more_lists.json").read_text()).values()]
    random = np.random.default_rng(part)
    for text in texts[part % 7 :: 7][:SENTENCES]:
        *words, last = text.lower().split()[:MAX_WORDS]
        yield [word + "," * (random.random() < 1 / 7) for word in words] + [last + "."]


def _output(*command, given=None):
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def _timed(names, ends):
    return [(name, *span) for name, span in zip(names, itertools.pairwise([0, *map(float, ends)]), strict=True)]


def _utterance(samples, words, phones, counts):
    """Each word has so many of the phones that are not pauses. None if they do not add up."""
    said, bounds = [phone for phone in phones if phone[0] != "pau"], np.cumsum([0, *counts])
    if bounds[-1] != len(said) or 0 in counts:
        return None
    edges = [(said[first][1], said[last - 1][2]) for first, last in itertools.pairwise(bounds)]
    return Utterance(samples, [word.strip(",.") for word in words], np.array(edges), phones)


def flite(voice, words):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        listed = _output("flite", "-voice", voice, "-psdur", "-t", " ".join(words), "-o", file.name).split()
        samples = read_audio(file.name, RATE)
    alone = (_output("flite", "-ps", "-t", word, "-o", "none").split() for word in words)
    phones = _timed(*zip(*(each.split(":") for each in listed), strict=True))
    return _utterance(samples, words, phones, [len(own) - own.count("pau") for own in alone])


def festival(voice, words):
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        script = f"""(voice_{voice}) (set! u (utt.synth (Utterance Text "{" ".join(words)}")))
            (utt.save.wave u "{file.name}" 'riff)
            (mapcar (lambda (s) (format t "%s %f %s\\n" (item.name s) (item.feat s "end")
                (item.feat s "R:SylStructure.parent.parent.R:Token.parent.id"))) (utt.relation.items u 'Segment))"""
        names, ends, owners = zip(
            *map(str.split, _output("festival", "--pipe", given=script).splitlines()), strict=True
        )
        samples = read_audio(file.name, RATE)
    # A phone that a later rule inserted has no word of its own, and goes with the one before.
    said = [owner for name, owner in zip(names, owners, strict=True) if name != "pau"]
    said = itertools.accumulate(said, lambda before, owner: before if owner == "0" else owner)
    counts = [len(list(own)) for _, own in itertools.groupby(said)]
    return _utterance(samples, words, _timed(names, ends), counts) if len(counts) == len(words) else None


def piper(voice, texts):
    """Its input has a filler after each symbol. Neighbours share a filler, and a space, equally."""
    model, config = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", PIPER[voice] + e) for e in ("", ".json"))
    importlib.import_module("onnxruntime").set_seed(0)
    speaker = importlib.import_module("piper").PiperVoice.load(model, config, include_alignments=True)
    rate = speaker.config.sample_rate
    for words in texts:
        spelled = [[p for p in speaker.phonemize(word.strip(",."))[0] if p != " "] for word in words]
        symbols, firsts = [], []
        for word, own in zip(words, spelled, strict=True):
            firsts.append(len(symbols))
            symbols += [*own, *(mark for mark in word if mark in ",."), " "]
        samples, counts = speaker.phoneme_ids_to_audio(speaker.phonemes_to_ids(symbols[:-1]), include_alignments=True)
        bounds = (np.cumsum(counts) - counts / 2)[1::2] / rate
        edges = np.array([(bounds[at], bounds[at + len(own)]) for at, own in zip(firsts, spelled, strict=True)])
        for i in (i for i, word in enumerate(words) if word[-1] not in ",."):
            edges[i, 1] = edges[i + 1, 0] = (edges[i, 1] + edges[i + 1, 0]) / 2
        phones = list(zip(symbols, bounds, bounds[1:], strict=False))
        yield Utterance(soxr.resample(samples, rate, RATE), [word.strip(",.") for word in words], edges, phones)


def synthesized(name, part):
    """`name` is a program and its voice, such as "flite rms"."""
    program, voice = name.split()
    if program == "piper":
        return list(piper(voice, sentences(part)))
    return list(filter(None, ({"flite": flite, "festival": festival}[program](voice, w) for w in sentences(part))))


def timit(folder, regions):
    """The sample that NLTK distributes, without the two sentences that every speaker reads."""

    def labels(path):
        return [(name, int(a) / RATE, int(b) / RATE) for a, b, name in map(str.split, path.read_text().splitlines())]

    for path in sorted(Path(folder).glob(f"dr[{regions}]-*/s[ix]*.wav")):
        words = labels(path.with_suffix(".wrd"))
        edges = np.array([word[1:] for word in words])
        yield Utterance(read_audio(path, RATE), [word[0] for word in words], edges, labels(path.with_suffix(".phn")))


def _convolved(samples, response):
    size = len(samples) + len(response)
    return np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(response, size), size)[: len(samples)]


def noisy(utterance, decibels=10):
    """With pink noise, so far below the utterance's mean power."""
    count = len(utterance.samples)
    white = np.fft.rfft(np.random.default_rng(count).normal(size=count))
    noise = np.fft.irfft(white / np.sqrt(np.fft.rfftfreq(count, 1 / RATE).clip(50)), count)
    noise *= utterance.samples.std() / noise.std() * 10 ** (-decibels / 20)
    return utterance._replace(samples=(utterance.samples + noise).astype(np.float32))


def reverberant(utterance, seconds=0.5):
    """In a room whose echo is as strong as the direct sound, and falls by 60 dB in so many seconds."""
    times = np.arange(round(seconds * RATE)) / RATE
    echo = np.random.default_rng(len(utterance.samples)).normal(size=len(times)) * 1e-3 ** (times / seconds)
    echo[: RATE // 200] = 0
    response = echo / np.linalg.norm(echo) + (times == 0)
    return utterance._replace(samples=_convolved(utterance.samples, response).astype(np.float32))


def hiss_error(utterances):
    """A check on the stated times: the median seconds from the start of a word's sibilant to where hiss begins."""
    found, window = [], np.ones(RATE // 100)
    for samples, _, edges, phones in utterances:
        power, slope = (np.convolve(x**2, window, "same")[:: RATE // 1000] for x in (samples[1:], np.diff(samples)))
        is_hiss = (slope > 0.3 * power).astype(int)
        said = [phone for phone in phones if phone[0] != " "]
        for (before, *_), (name, start, end) in itertools.pairwise(said):
            if (
                name in SIBILANTS
                and before[0] in SONORANTS
                and len(own := edges[:, 0][abs(edges[:, 0] - start) < 0.03])
            ):
                first, last = max(round(1000 * start) - 100, 0), round(1000 * end)
                onset = first + np.argmin(np.cumsum(2 * is_hiss[first:last] - 1))
                found.append(abs(own[0] - onset / 1000))
    return np.median(found)


def onset_lateness(utterances):
    """Another: the median seconds by which a word after a pause is stated to start after its level is within 30 dB."""
    found, window = [], np.ones(RATE // 200)
    for samples, _, edges, _ in utterances:
        power = np.convolve(samples**2, window, "same")[:: RATE // 1000]
        for before, (start, end) in zip([0, *edges[:-1, 1]], edges, strict=True):
            if start - before >= 0.1:
                own = power[(first := round(500 * (before + start))) : round(1000 * end)]
                found.append(start - (first + np.argmax(own > 1e-3 * own.max())) / 1000)
    return np.median(found)
