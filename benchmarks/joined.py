"""Texts that do not match their audio, on the shared clips joined end to end: python -m benchmarks.joined"""

import itertools
import json
import tempfile
import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.decoding import SHARED
from pathsum import speech
from pathsum.speech import audio
from pathsum.speech.clips import cut
from pathsum.speech.pipeline import Job

FRAME_SECONDS, RATE, DRAWS = 0.02, 16_000, 4
CASES = {
    "the whole text": {},
    "a fifth of the lines removed": {"remove": True},
    "unspoken lines added": {"add": True},
    "both": {"remove": True, "add": True},
    "four words missing inside long lines": {"thin": True},
}


class Score(NamedTuple):
    errors: np.ndarray
    """Seconds, for each spoken word's start."""
    marked: list[bool]
    """For each unspoken line."""
    wrongly_marked: list[bool]
    """For each spoken line."""


def clips(shared):
    return json.loads((shared / "speech" / "expected_words.json").read_text())


def recordings():
    return [audio.read(SHARED / "speech" / "audio" / f"{name}.flac", RATE).samples for name in clips(SHARED)]


def lines_of(shared, offsets):
    """Each word with its start in its clip alone, moved by the seconds before that clip."""
    return [
        [(word["word"], offset + word["start_frame"] * FRAME_SECONDS) for word in clip["words"]]
        for clip, offset in zip(clips(shared).values(), offsets, strict=False)
    ]


def altered(lines, seed, remove=False, add=False, thin=False):
    """An unspoken line is 5 to 20 words drawn from the text, without starts. A long line has 12 words or more."""
    random, words = np.random.default_rng(seed), [word for line in lines for word, _ in line]
    removed = random.permutation(len(lines))[: len(lines) // 5 * remove]
    lines = [line for i, line in enumerate(lines) if i not in removed]
    for i, line in enumerate(lines):
        if thin and len(line) >= 12:
            at = random.integers(1, len(line) - 4)
            lines[i] = line[:at] + line[at + 4 :]
    for _ in range(5 * add):
        unspoken = [(str(word), None) for word in random.choice(words, random.integers(5, 21))]
        lines.insert(random.integers(len(lines) + 1), unspoken)
    return lines


def text_of(lines):
    return "\n".join(" ".join(word for word, _ in line) for line in lines)


def scored(lines, starts, are_marked):
    true = [start for line in lines for _, start in line]
    errors = [abs(found - start) for found, start in zip(starts, true, strict=True) if start is not None]
    marks = [(line[0][1] is None, mark) for line, mark in zip(lines, are_marked, strict=True)]
    return Score(np.array(errors), *([mark for kind, mark in marks if kind == side] for side in (True, False)))


def ours(scores, tokens, lines):
    found = speech.align_emissions(scores, text_of(lines), tokens, FRAME_SECONDS, refine_edges=False)
    return scored(lines, [word.start for word in found.words], [not line.spoken for line in found.lines])


def theirs(scores, tokens, lines):
    """At its best: free blanks between lines, and a window as long as the audio. Below −2 a line counts as marked."""
    peer = peers.ctc_segmentation()
    config = peer.CtcSegmentationParameters(char_list=tokens, index_duration=FRAME_SECONDS)
    config.blank_transition_cost_zero, config.min_window_size = True, len(scores)
    spelled = ["|".join(word for word, _ in line) for line in lines]
    truth, begins = peer.prepare_token_list(config, [np.array([tokens.index(c) for c in line]) for line in spelled])
    times, chances, _ = peer.ctc_segmentation(config, scores.numpy(), truth)
    places = [np.cumsum([1, *(len(word) + 1 for word, _ in line[:-1])]) for line in lines]
    starts = [times[begin + place] for begin, own in zip(begins, places, strict=False) for place in own]
    segments = peer.determine_utterance_segments(config, begins, chances, times, spelled)
    return scored(lines, starts, [score < -2 for *_, score in segments])


def report_warnings(tokens):
    """A text that is too long for the audio is an error, which gives the same cause."""
    texts, warned = [text_of([line]) for line in lines_of(SHARED, itertools.repeat(0))], {True: [], False: []}
    named = np.load(SHARED / "speech" / "emissions.npz")
    for i, scores in enumerate(named[name] for name in clips(SHARED)):
        for j, text in enumerate(texts):
            try:
                message = " ".join(speech.align_emissions(scores, text, tokens, FRAME_SECONDS).warnings)
            except ValueError as error:
                message = str(error)
            warned[i == j].append("another recording" in message)
    own, other = (f"{sum(warned[side])} of {len(warned[side])}" for side in (True, False))
    print(f"Warned of: {other} texts of other clips, and {own} own texts.")


def report_cuts(aligner, samples, lines):
    """A letter is lost if the clip gives it under half of the probability that the whole recording gave it."""
    with tempfile.TemporaryDirectory() as folder:
        with wave.open(f"{folder}/all.wav", "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(audio.as_pcm(samples))
        found = aligner.align(f"{folder}/all.wav", text_of(lines))
        kept, _ = cut(found, Path(folder), 0)
        again = [aligner.align(f"{folder}/all-{clip.number:04}.wav", clip.line.text).lines[0] for clip in kept]
    before, after = ([[c for w in line.words for c in w.characters] for line in side] for side in (found.lines, again))
    whole = sum(line.spoken and len(a) == len(b) for line, a, b in zip(again, after, before, strict=True))
    lost = sum(a[i].score < b[i].score / 2 for a, b in zip(after, before, strict=True) for i in (0, -1))
    print(f"Cut: {whole} of {len(lines)} clips align again with every letter; {lost} first or last letters are lost.")
    print(f"The lines' confidences are from {min(line.confidence for line in found.lines):.2f}.")


def main():
    parts = recordings()
    model = (aligner := speech.Aligner(device="cpu"))._aligner.model
    job = Job(None, audio.source(np.concatenate(parts), RATE, RATE), keeps_frames=True)
    scores, tokens = aligner._aligner.pipeline().run_one(job).frames, list(model.vocabulary.names)
    lines = lines_of(SHARED, np.cumsum([0, *map(len, parts)]) / RATE)
    print("| text | | within 40 ms | worst | unspoken lines marked | spoken lines marked |\n" + "| --- " * 6 + "|")
    for case, changes in CASES.items():
        for name, align in {"**pathsum**": ours, "ctc-segmentation": peers.ctc_segmentation() and theirs}.items():
            if align:
                runs = [
                    align(scores, tokens, altered(lines, seed, **changes)) for seed in range(DRAWS if changes else 1)
                ]
                errors, *marks = (np.concatenate(column) for column in zip(*runs, strict=True))
                counts = " | ".join(f"{each.sum()} of {len(each)}" if len(each) else "" for each in marks)
                figures = f"{100 * (errors <= 0.0401).mean():.1f} % | {errors.max():.2f} s | {counts}"
                print(f"| {case * (align is ours)} | {name} | {figures} |")
    report_warnings(tokens)
    report_cuts(aligner, np.concatenate(parts), lines)


if __name__ == "__main__":
    main()
