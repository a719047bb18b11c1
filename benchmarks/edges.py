"""Word edges against true ones, beside torchaudio's recipe: python -m benchmarks.edges [--timit FOLDER]"""

import argparse
import dataclasses
import functools
import itertools

import numpy as np
import torch

import pathsum
from benchmarks import peers, voices
from pathsum.speech import aligner, audio
from pathsum.speech.models import families, hub
from pathsum.speech.pipeline import Job
from pathsum.speech.text import parse

TUNING = {"flite rms": 0, "flite slt": 1, "festival kal_diphone": 2, "piper ljspeech": 3}
HELD_OUT = {"flite awb": 4, "festival ked_diphone": 5, "piper john": 6, "piper cori": 4}
"""Each voice, with the part of the sentences that it reads."""
TUNING_REGIONS, HELD_OUT_REGIONS = "1357", "2468"


def recipe(model, frames, utterance):
    """As in torchaudio's tutorial. Without torchaudio, `pathsum.forced_align` gives the same path."""
    library, vocabulary = peers.torchaudio_functional() or pathsum, model.vocabulary
    words = [model.tokenizer.tokenize(word) for word in utterance.words]
    between = [vocabulary.separator] * (vocabulary.separator is not None)
    targets = [token for word in words for token in (*between, *word)][len(between) :]
    path, scores = library.forced_align(frames[None].cpu(), torch.tensor([targets]), blank=vocabulary.blank)
    spans = library.merge_tokens(path[0], scores[0], blank=vocabulary.blank)
    firsts = itertools.accumulate((len(word) + len(between) for word in words), initial=0)
    edges = [(spans[at].start, spans[at + len(word) - 1].end) for at, word in zip(firsts, words, strict=False)]
    return np.array(edges) * len(utterance.samples) / len(frames) / voices.RATE


def methods(ours, utterance):
    """Each one's W×2 edges, from one run of the model."""
    source = audio.source(utterance.samples, voices.RATE, ours.model.sample_rate, None, None)
    job = ours.pipeline().run_one(Job(None, source, keeps_frames=True))

    def aligned(**options):
        task = ours.task(parse.parse(" ".join(utterance.words), "the text"), job.audio)
        task.config = dataclasses.replace(task.config, skip_lines=False, **options)
        return np.array([(word.start, word.end) for word in ours.align(task, job).words])

    if ours.model.is_transducer:
        found = {"frames": aligned(refine_edges=False), "pathsum": aligned()}
    else:
        found = {"torchaudio": recipe(ours.model, job.frames, utterance), "pathsum": aligned()}
    job.envelope = None
    return found | {"pathsum, from the emissions alone": aligned()}


def report(title, ours, utterances, checks=(voices.hiss_error, voices.onset_lateness)):
    runs, true = [methods(ours, each) for each in utterances], np.concatenate([each.edges for each in utterances])
    cells = [title, f"{len(true):,}"]
    for name in runs[0]:
        errors = 1000 * abs(np.concatenate([run[name] for run in runs]) - true).round(6)
        cells.append(
            f"{errors.mean():.1f} ms, {100 * (errors <= 20).mean():.0f} %, {100 * (errors <= 50).mean():.0f} %"
        )
    cells += [f"{1000 * check(utterances):.0f} ms" for check in checks]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=hub.DEFAULT_CTC_MODEL)
    parser.add_argument("--timit", metavar="FOLDER", help="corpora/timit of NLTK's data")
    parser.add_argument("--voices", nargs="*", choices=TUNING | HELD_OUT, help="by default all, tuning or held out")
    parser.add_argument("--tuning", action="store_true", help="take the speakers that the constants were fitted on")
    parser.add_argument("--clean", action="store_true", help="leave out noise and reverberation")
    options = parser.parse_args()
    measure = functools.partial(report, ours=aligner.ModelAligner(families.load(options.model), aligner.AlignConfig()))
    print("Each method has its mean error, and the shares within 20 and 50 ms.")
    print("| speech | words | torchaudio, or frames | pathsum | emissions alone | hiss off by | onsets late by |")
    if options.timit:
        people = list(voices.timit(options.timit, TUNING_REGIONS if options.tuning else HELD_OUT_REGIONS))
        measure("TIMIT", utterances=people)
        for change in () if options.clean else (voices.noisy, voices.reverberant):
            measure(f"TIMIT, {change.__name__}", utterances=list(map(change, people[::3])), checks=())
    for name in (TUNING if options.tuning else HELD_OUT) if options.voices is None else options.voices:
        measure(name, utterances=voices.synthesized(name, (TUNING | HELD_OUT)[name]))


if __name__ == "__main__":
    main()
