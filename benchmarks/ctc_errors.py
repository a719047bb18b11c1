"""Word errors of the CTC search with its defaults, which were chosen on the speakers of TUNING alone."""

import itertools
import re

from benchmarks import ctc_clips
from benchmarks.decoding import SHARED
from pathsum.search import CTCDecoder

CASES = ["wav2vec 2.0", "Parakeet CTC"]
TUNING = ("533", "1688", "2033")
PYCTCDECODE_GRID = [0.1, 0.25, 0.5, 0.8], [0.0, 1.5], [-1.0, -3.0, -10.0]
"""Of alpha, beta and unk_score_offset."""


def count_errors(texts, tuning=TUNING):
    """For the held-out speakers and then the others: word errors, and how many of them are rare words missed."""
    from rapidfuzz.distance import Levenshtein

    counts = [[0, 0], [0, 0]]
    for name, *words in map(str.split, (SHARED / "speech" / "text").read_text().splitlines()):
        half, rare = counts[name.split("-")[0] in tuning], ctc_clips.boost_lists()[name]["rare"]
        for edit, i, _ in Levenshtein.editops(words, re.findall(r"[\w']+", texts[name].upper())):
            half[0] += 1
            half[1] += edit != "insert" and words[i] in rare
    return counts


def our_errors(model):
    clips = ctc_clips.clips(model)
    found = {"greedy": count_errors({name: clips.greedy(name) for name in clips.scores})}
    lists = [ctc_clips.boost_lists()[name]["list"] for name in clips.scores]
    boosts = {"": None, ", lists of 100": lists, ", lists of 5,100": [each + ctc_clips.distractors() for each in lists]}
    for title, lm in [("no model", None), ("trigram", ctc_clips.language_model())]:
        decoder = CTCDecoder(clips.tokens, lm)
        for suffix, boost in boosts.items():
            hypotheses = decoder.decode(*clips.padded(clips.scores), boost)
            found[title + suffix] = count_errors(
                dict(zip(clips.scores, [each[0].text for each in hypotheses], strict=True))
            )
    return found


def _pyctcdecode_errors(model):
    clips, tried = ctc_clips.clips(model), []
    if (decoder := ctc_clips.pyctcdecode(clips.tokens)) is None:
        return {}

    def errors():
        return count_errors({name: decoder.decode(each.numpy(), beam_width=16) for name, each in clips.scores.items()})

    default = errors()
    for alpha, beta, offset in itertools.product(*PYCTCDECODE_GRID):
        decoder.reset_params(alpha=alpha, beta=beta, unk_score_offset=offset)
        tried.append(errors())
    return {
        "pyctcdecode, its defaults": default,
        "pyctcdecode, best on the tuning half": min(tried, key=lambda halves: halves[::-1]),
        "pyctcdecode, best on the held-out half": min(tried),
    }


def rows(device, cases):
    return [
        {"case": model, "search": search, "errors": errors}
        for model in (cases if device.type == "cpu" else [])
        for search, errors in (our_errors(model) | _pyctcdecode_errors(model)).items()
    ]
