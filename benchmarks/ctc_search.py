"""The CTC prefix search with a beam of 16, from scores to each utterance's best text."""

import difflib
import itertools
import random
import statistics

import torch

from benchmarks import ctc_clips, peers
from benchmarks.measure import require
from pathsum.search import CTCDecoder, fusion

SHAPE = "utterances, frames, tokens"
CASES = {
    f"{units}, {title}": (model, title)
    for units, model in [("characters", "wav2vec 2.0"), ("subwords", "Parakeet CTC")]
    for title in ["no model", "trigram", "trigram and 20,000 phrases"]
}
BEAM = 16
TORCHAUDIO_BEAM = 6
"""At 16, torchaudio 2.11 aborts on an H100 with an illegal address (github.com/pytorch/audio/issues/3754)."""


def _phrases():
    draw, words = random.Random(0), ctc_clips.distractors()
    return words + [" ".join(draw.choices(words, k=2)) for _ in range(20_000 - len(words))]


def _encoder(device):
    """At its real size, with random weights, on 32 clips of 15 s."""
    library = peers.transformers()
    with torch.device(device):
        model, features = library.ParakeetEncoder(library.ParakeetEncoderConfig()), torch.randn(32, 1501, 80)
    model, features = model.bfloat16().eval(), features.bfloat16()
    return torch.inference_mode()(lambda: model(features))


def _gpu_peers(title, tokens, scores, decoder):
    if title != "no model" or (package := peers.torchaudio_decoders()) is None:
        return {}
    search = package.cuda_ctc_decoder(tokens, beam_size=TORCHAUDIO_BEAM)
    lengths = torch.full(scores.shape[:1], scores.shape[1], dtype=torch.int32, device=scores.device)
    name = f"torchaudio, beam of {TORCHAUDIO_BEAM}"
    return {name: lambda: [decoder.vocabulary.text(found[0].tokens) for found in search(scores, lengths)]}


def _cpu_peers(title, clips):
    calls, rows = {}, list(clips.scores.values())
    if title == "trigram" and (theirs := ctc_clips.pyctcdecode(clips.tokens)):
        calls["pyctcdecode"] = lambda: [theirs.decode(each.numpy(), beam_width=BEAM) for each in rows]
    if title == "trigram" and "|" in clips.tokens:
        weights = fusion.LM_WEIGHT, fusion.WORD_BONUS
        for name, pruning in [("Flashlight", (len(clips.tokens), 50)), ("Flashlight, with our pruning", (16, 8))]:
            if text := ctc_clips.flashlight(clips.tokens, BEAM, *pruning, *weights):
                calls[name] = lambda text=text: list(map(text, rows))
    return calls


def run(meter, case):
    """A GPU takes 32 utterances of 15 s, and a CPU the 40 clips."""
    model, title = CASES[case]
    clips = ctc_clips.clips(model)
    scores, lengths = (clips.joined(32, 15).to(meter.device), None) if meter.on_gpu else clips.padded(clips.scores)
    decoder = CTCDecoder(clips.tokens, None if title == "no model" else ctc_clips.language_model(), BEAM)
    boost, turns = _phrases() if "phrases" in title else None, itertools.count()

    def best_texts(scores=scores, boost=boost):
        return [found[0].text for found in decoder.decode(scores, lengths, boost)]

    calls, ours = {"pathsum": best_texts}, best_texts()
    require(ours == best_texts(scores.cpu()), f"{case}, from the CPU's")
    if boost:
        calls["pathsum, a new list"] = lambda: best_texts(boost=[*boost[1:], "x" * (1 + next(turns) % 9)])
    elif title == "trigram":
        calls["pathsum, all hypotheses' words"] = lambda: [
            [each.words for each in found] for found in decoder.decode(scores, lengths)
        ]
    theirs = _gpu_peers(title, clips.tokens, scores, decoder) if meter.on_gpu else _cpu_peers(title, clips)
    for name, call in theirs.items():
        pairs = zip(ours, call(), strict=True)
        alike = statistics.mean(difflib.SequenceMatcher(None, a.split(), b.split()).ratio() for a, b in pairs)
        require(alike > 0.85, f"{name} has only {alike:.0%} of our words in {case}")
        calls[name] = call
    if meter.on_gpu and case == "subwords, trigram":
        calls["Parakeet's encoder"] = _encoder(meter.device)
    for call in calls.values():
        call()
    return meter.row(case, tuple(scores.shape), None, calls) | {"frames": sum(lengths or [scores[..., 0].numel()])}
