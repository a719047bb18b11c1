"""Train a small recogniser on transcripts with 30 % of their words missing or wrong, on the CPU, in under a minute.

The speech is made up: each word is a fixed sound of three frames, in noise, with pauses of random length. The same
model is trained with CTC and with `otc_loss`, and for comparison with CTC on the true transcripts. Each is then tested
on new utterances. Run: python examples/train_flawed.py [seed]
"""

import sys

import torch
from rapidfuzz.distance import Levenshtein

import pathsum

WORDS, SOUND, FEATURES, NOISE = 30, 3, 16, 0.7
LENGTH, FRAMES = 8, 48
MISSING, WRONG = 0.15, 0.15
UTTERANCES, BATCH, STEPS = 400, 32, 700


def speak(sounds, count):
    """B×T×FEATURES frames, and their B×LENGTH words. Words count from 1, because 0 is the blank."""
    words, frames = torch.randint(1, WORDS + 1, (count, LENGTH)), NOISE * torch.randn(count, FRAMES, FEATURES)
    pauses = torch.randint(FRAMES - LENGTH * SOUND + 1, (count, LENGTH)).sort().values
    times = (pauses + SOUND * torch.arange(LENGTH))[..., None] + torch.arange(SOUND)
    frames[torch.arange(count)[:, None, None], times] += sounds[words - 1]
    return frames, words


def spoil(words):
    """Padded transcripts and their lengths, after some words are dropped and others replaced."""
    fate = torch.rand(words.shape)
    others = (words - 1 + torch.randint(1, WORDS, words.shape)) % WORDS + 1
    is_missing, written = fate < MISSING, torch.where(fate < MISSING + WRONG, others, words)
    return written.gather(1, is_missing.int().argsort(stable=True)), (~is_missing).sum(1)


def train(loss_of, frames, transcripts, lengths):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(FEATURES, 96, 5, padding=2), torch.nn.ReLU(), torch.nn.Conv1d(96, WORDS + 1, 3, padding=1)
    )
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, STEPS)
    for batch in torch.randint(len(frames), (STEPS, BATCH)):
        loss = loss_of(model(frames[batch].mT).mT, transcripts[batch], [FRAMES] * BATCH, lengths[batch])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return model


def word_error_rate(model, frames, words):
    heard = [[w for w in path.unique_consecutive().tolist() if w] for path in model(frames.mT).argmax(1)]
    return sum(map(Levenshtein.distance, heard, words.tolist())) / words.numel()


def main(seed=0):
    torch.manual_seed(seed)
    sounds = torch.randn(WORDS, SOUND, FEATURES)
    (frames, words), test = speak(sounds, UTTERANCES), speak(sounds, 500)
    true, flawed = (words, torch.full((UTTERANCES,), LENGTH)), spoil(words)
    ctc = pathsum.nn.CTCLoss(from_logits=True, batch_first=True)
    runs = {
        "CTC, true transcripts": (ctc, true),
        "CTC, flawed transcripts": (ctc, flawed),
        "OTC, flawed transcripts": (pathsum.nn.OTCLoss(from_logits=True), flawed),
    }
    rates = {}
    for name, (loss_of, transcripts) in runs.items():
        torch.manual_seed(seed)
        rates[name] = word_error_rate(train(loss_of, frames, *transcripts), *test)
        print(f"{name}: {rates[name]:.1%} of the words wrong")
    return rates


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
