"""A call's scores, lengths and graphs, checked and put on one device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pathsum._core import checks, dispatch
from pathsum._core.alarm import Alarm
from pathsum._core.checks import IntsLike
from pathsum._core.targets import as_indices
from pathsum.fsa import op
from pathsum.fsa.acceptor import Fsa, check_shapes
from pathsum.fsa.batch import ChainBatch, FsaBatch
from pathsum.fsa.trellis import Graphs
from pathsum.kernels.common.layout import working_dtype

GraphsLike = Fsa | Sequence[Fsa]

MAX_MEMORY = 4 << 30


class Call(NamedTuple):
    """Run an operator, queue any other work, and then call `raise_if_invalid`."""

    scores: Tensor
    lengths: Tensor
    graphs: Graphs
    max_memory: int
    sets_alarm: bool
    check: Callable[[], object] | None

    def arguments(self) -> tuple[Any, ...]:
        return self.scores, self.lengths, *self.graphs, self.max_memory

    def totals(self) -> Tensor:
        """In float64, with gradients."""
        weights = self.graphs.weights
        needs_grad = self.scores.requires_grad or (weights is not None and weights.requires_grad)
        return op.total(*self.arguments(), self.sets_alarm, needs_grad and torch.is_grad_enabled())[0]

    def raise_if_invalid(self) -> None:
        if self.check is not None and (not self.sets_alarm or Alarm.of(self.scores.device).has_rung()):
            self.check()


def _joined_weights(graphs: Sequence[Fsa], scores: Tensor) -> Tensor:
    for graph in graphs:
        check_shapes(graph)
    parts = [graph.weights for graph in graphs] + [graph.finals for graph in graphs]
    if any(part.device != parts[0].device for part in parts):
        parts = [part.to(scores.device) for part in parts]
    joined = torch.cat([*parts, parts[0].new_full((1,), -math.inf)]).to(working_dtype(scores))
    if joined.device != scores.device and dispatch.is_capturing(scores.device):
        raise ValueError(f"a graph's weights must be on {scores.device} while a CUDA graph is being captured")
    return joined.to(scores.device, non_blocking=scores.is_cuda)


def _listed(graphs: GraphsLike, scores: Tensor) -> Graphs:
    if isinstance(graphs, Fsa):
        sizes = [graphs.num_states, graphs.num_arcs]
        return Graphs(graphs.table, None, _joined_weights([graphs], scores), sizes, [], True)
    members = [graphs[b] for b in range(len(graphs))]
    if not members:
        no_arcs = torch.zeros(3, 0, dtype=torch.int32, device="cpu")
        return _listed(Fsa(no_arcs, scores.new_zeros(0), scores.new_zeros(1)), scores)
    if isinstance(members[0], Fsa) and all(graph is members[0] for graph in members):
        return _listed(members[0], scores)
    batch = graphs if isinstance(graphs, FsaBatch) else FsaBatch(members)
    return Graphs(batch.table, None, _joined_weights(members, scores), batch.sizes, [], batch.is_lasting)


def _lengths_check(name: str, lengths: Tensor, frames: int) -> Callable[[], object]:
    """Lengths on a GPU start on their way to the host now, so that the check waits for no later work."""
    device, lengths = lengths.device, lengths.to("cpu", non_blocking=lengths.is_cuda)
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def check() -> None:
        if copied is not None:
            copied.synchronize()
        checks.lengths_on_host(name, lengths, len(lengths), frames)

    return check


def prepare(
    log_probs: Tensor, lengths: IntsLike, graphs: GraphsLike, validate: bool, max_memory: int, name: str = "lengths",
    tokens: int | None = None,
) -> Call:  # fmt: skip
    """`name` is the caller's for `lengths`, and `tokens` its count of the columns, if it added one for wildcards."""
    checks.check_scores("log_probs", log_probs, (3,), "B×T×V")
    scores, max_memory = dispatch.to_backend(log_probs), checks.int_in_range("max_memory", max_memory, 0, 2**62)
    (batch, frames, vocabulary), device, validate = scores.shape, scores.device, dispatch.may_sync(scores, validate)
    given = checks.as_lengths(name, lengths, batch)
    if not isinstance(graphs, (Fsa, FsaBatch, list, tuple)):
        raise TypeError(f"graphs must be an Fsa, or a list of one for each utterance, not {type(graphs).__name__}")
    if not isinstance(graphs, Fsa) and len(graphs) != batch:
        raise ValueError(f"there are {len(graphs)} graphs or targets, but the batch has {batch} utterances")
    lengths = as_indices(name, given, device)
    if not isinstance(graphs, ChainBatch):
        check = _lengths_check(name, given, frames) if validate else None
        return Call(scores, lengths, _listed(graphs, scores), max_memory, False, check)
    chain, targets, target_lengths = graphs.chain, graphs.targets, graphs.target_lengths
    for option, column in ("blank", chain.blank), ("wildcard", chain.wildcard):
        if column >= vocabulary:
            raise ValueError(f"{option} is {column}, but the vocabulary has {vocabulary} entries")
    on_device = as_indices("targets", targets, device), as_indices("target_lengths", target_lengths, device)
    given_on_host = scores.is_cuda and targets.is_cpu and target_lengths.is_cpu and given.is_cpu
    check = partial(graphs.check, given, frames, tokens or vocabulary, name) if validate else None
    fields: list[Any] = [*chain]  # torch 2.9 cannot compile a slice of a named tuple.
    chained = Graphs(*on_device, None, fields[:3], fields[3:], False)
    return Call(scores, lengths, chained, max_memory, validate and not given_on_host, check)
