"""Random acceptors, and the regimes in which the kernels walk them."""

import math

import torch

from pathsum.fsa import Fsa


def random_fsa(states, arcs, vocabulary, *, hubs=False, learnable=False, device="cpu"):
    """With `hubs`, a few states have most of the arcs. State 0 has a loop and is final, so every length has a path."""
    sources, destinations = (torch.rand(2, arcs) ** (4 if hubs else 1) * states).long()
    sources[:1] = destinations[:1] = 0
    finals = torch.randn(states).masked_fill(torch.arange(states) % 3 == 1, -math.inf)
    weights, finals = (each.to(device).requires_grad_(learnable) for each in (torch.randn(arcs), finals))
    return Fsa.from_arcs(sources, destinations, torch.randint(vocabulary, (arcs,)), weights, finals)


def relative_error(found, true):
    return ((found.detach().double().cpu() - true.cpu()).norm() / true.double().norm().clamp_min(1e-300)).item()
