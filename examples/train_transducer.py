"""Train a tiny transducer with each loss on a made-up task, on the CPU, in seconds.

Every label sounds for one noisy frame, with silence of random length around it. The model must
name the labels in order. Run: python examples/train_transducer.py [rnnt] [multiblank] [tdt] [joint] [pruned]
"""

import sys

import torch

import pathsum

LABELS, FRAMES, MAX_LABELS, HIDDEN = 6, 20, 5, 32
BIG_BLANKS, DURATIONS = (2, 4), (0, 1, 2, 3)
# Each loss, with its columns: the labels, any big blanks, the blank, any durations.
LOSSES = {
    "rnnt": (pathsum.nn.RNNTLoss(inplace=True), LABELS + 1),
    "multiblank": (pathsum.nn.MultiblankRNNTLoss(BIG_BLANKS, sigma=0.05), LABELS + len(BIG_BLANKS) + 1),
    "tdt": (pathsum.nn.TDTLoss(DURATIONS, sigma=0.05), LABELS + 1 + len(DURATIONS)),
}
# Two ways to train RNN-T without its B×T×(U+1)×V logits.
FORMS, RANGE = ("joint", "pruned"), 3


def make_batch(size):
    """Sounds (B×T×LABELS), targets and their lengths. No label comes twice in a target."""
    targets = torch.rand(size, LABELS).argsort()[:, :MAX_LABELS]
    lengths = torch.randint(1, MAX_LABELS + 1, (size,))
    sounds = 0.05 * torch.randn(size, FRAMES, LABELS)
    for sound, target, length in zip(sounds, targets, lengths, strict=True):
        sound[torch.randperm(FRAMES - 4)[:length].sort().values, target[:length]] += 1
    return sounds, targets, lengths


class Transducer(torch.nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.encoder = torch.nn.Conv1d(LABELS, HIDDEN, 9, padding=4)
        self.predictor = torch.nn.Embedding(LABELS + 1, HIDDEN)  # It sees the last label; LABELS is the start.
        self.joiner = pathsum.nn.JointRNNTLoss(HIDDEN, columns, blank=-1, activation="relu")
        self.am, self.lm = torch.nn.Linear(HIDDEN, columns), torch.nn.Linear(HIDDEN, columns)  # For pruning.

    def sides(self, sounds, previous):
        return self.encoder(4 * sounds.mT).mT, self.predictor(previous)

    def forward(self, sounds, previous):
        """B×T×N×columns, for B×N previous labels."""
        encoded, predicted = self.sides(sounds, previous)
        return self.joiner.logits(encoded[:, :, None], predicted[:, None])

    def loss(self, name, sounds, targets, *lengths):
        previous = torch.nn.functional.pad(targets, (1, 0), value=LABELS)
        if name in LOSSES:
            return LOSSES[name][0](self(sounds, previous), targets, *lengths)
        encoded, predicted = self.sides(sounds, previous)
        if name == "joint":
            return self.joiner(encoded, predicted, targets, *lengths)
        am, lm = self.am(encoded), self.lm(predicted)
        simple, occupancy = pathsum.simple_rnnt_loss(am, lm, targets, *lengths, blank=-1, return_occupancy=True)
        ranges = pathsum.prune_ranges(occupancy, *lengths, RANGE)
        logits = self.joiner.logits(*pathsum.prune(encoded, predicted, ranges))
        return 0.5 * simple + pathsum.pruned_rnnt_loss(logits, targets, ranges, *lengths, blank=-1)


@torch.no_grad()
def decode(model, loss, sounds):
    """The labels that greedy search finds in each utterance."""
    arcs = {"multiblank": {"big_blank_durations": BIG_BLANKS}, "tdt": {"durations": DURATIONS}}.get(loss, {})
    decoder = pathsum.search.TransducerDecoder(model.predictor, model.joiner, start_token=LABELS, **arcs)
    return [best.tokens for (best,) in decoder.decode(model.encoder(4 * sounds.mT).mT)]


def train(loss, steps=400):
    """Return the loss at each step, and the share of new utterances that greedy decoding gets right."""
    torch.manual_seed(0)
    model = Transducer(LOSSES["rnnt" if loss in FORMS else loss][1])
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    history = []
    for _ in range(steps):
        sounds, targets, lengths = make_batch(32)
        value = model.loss(loss, sounds, targets, [FRAMES] * len(sounds), lengths)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        schedule.step()
        history.append(value.item())
    sounds, targets, lengths = make_batch(200)
    tests = zip(decode(model, loss, sounds), targets, lengths, strict=True)
    return history, sum(found == target[:length].tolist() for found, target, length in tests) / len(sounds)


if __name__ == "__main__":
    names = [*LOSSES, *FORMS]
    for name in sys.argv[1:] or names:
        if name not in names:
            sys.exit(f"no loss {name!r}: choose from {', '.join(names)}")
        losses, accuracy = train(name)
        print(f"{name}: the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}; {accuracy:.0%} decoded exactly")
