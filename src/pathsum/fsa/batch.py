"""A graph for each utterance of a batch."""

from collections.abc import Iterable, Sequence
from typing import overload

import numpy as np
import torch
from torch import Tensor

from pathsum._core import checks
from pathsum._core.targets import TargetLimits, check_targets
from pathsum.fsa.acceptor import Fsa, from_host
from pathsum.fsa.arcs import MAX_ARCS, MAX_LABELS, MAX_STATES, Arcs
from pathsum.kernels.fsa import tiles
from pathsum.kernels.fsa.layout import LEAVING, Chain


class FsaBatch(Sequence[Fsa]):
    """A list of graphs, one for each utterance. It is laid out for the kernels once, and a plain list in each call.

    >>> loop = Fsa.from_arcs([0], [0], [1], [0.0], {0: 0.0})
    >>> FsaBatch([loop, loop])[1]
    Fsa(1 states, 1 arcs, on cpu)
    """

    def __init__(self, graphs: Iterable[Fsa]) -> None:
        self._graphs = list(graphs)
        for b, graph in enumerate(self._graphs):
            if not isinstance(graph, Fsa):
                raise TypeError(f"graphs[{b}] must be an Fsa, not {type(graph).__name__}")
        # The other attributes are for the modules of this package.
        self.sizes = [size for graph in self._graphs for size in (graph.num_states, graph.num_arcs)]
        if sum(self.sizes) > 8 * (MAX_ARCS + MAX_STATES):
            raise ValueError(
                f"the graphs have {sum(self.sizes):,} states and arcs in all, which is too many for a batch"
            )
        self.table = torch.cat(
            [torch.zeros(3, 0, dtype=torch.int32, device="cpu"), *(g.table for g in self._graphs)], 1
        )
        self.is_lasting = not torch.compiler.is_compiling()
        """A compiler may put other values in the memory of a table that it made."""

    def __len__(self) -> int:
        return len(self._graphs)

    def _graph(self, b: int) -> Fsa:
        return self._graphs[b]

    @overload
    def __getitem__(self, index: int) -> Fsa: ...
    @overload
    def __getitem__(self, index: slice) -> "FsaBatch": ...
    def __getitem__(self, index: int | slice) -> "Fsa | FsaBatch":
        chosen = range(len(self))[index]
        return self._graph(chosen) if isinstance(chosen, int) else FsaBatch(map(self._graph, chosen))

    def __repr__(self) -> str:
        return f"FsaBatch({len(self)} graphs)"


class ChainBatch(FsaBatch):
    """Graphs that follow from B×L targets by a rule. A kernel expands them in each call, on the scores' device."""

    def __init__(self, targets: Tensor, target_lengths: Tensor, chain: Chain) -> None:
        self.targets, self.target_lengths, self.chain = targets, target_lengths, chain

    def __len__(self) -> int:
        return self.targets.shape[0]

    def check(self, lengths: Tensor, max_frames: int, vocabulary: int, lengths_name: str = "lengths") -> None:
        """Raise for the first bad value."""
        limits = TargetLimits(len(self), max_frames, vocabulary, self.chain.blank, lengths_name=lengths_name)
        check_targets(self.targets, lengths, self.target_lengths, limits)
        if self.chain.wildcard >= 0:
            targets, labels = checks.to_host(self.targets, self.target_lengths)
            for b, u in np.argwhere((targets == self.chain.wildcard) & (np.arange(targets.shape[1]) < labels[:, None])):
                raise ValueError(
                    f"targets[{b}, {u}] is {self.chain.wildcard}, the wildcard: a target holds labels only"
                )

    def _graph(self, b: int) -> Fsa:
        self.check(torch.zeros(len(self), dtype=torch.int64, device="cpu"), 0, MAX_LABELS)
        target = self.targets[b, None, : int(self.target_lengths[b])].long().cpu().numpy()
        length, states = np.array([target.size]), self.chain.num_states(target.size)
        destinations, labels, weights = (
            each[0] for each in tiles.chain_arcs(target, length, self.chain, states, LEAVING)
        )
        exists, finals = weights != -np.inf, tiles.chain_finals(length, self.chain, states)[0]
        return from_host(Arcs(exists.nonzero()[0], destinations[exists], labels[exists], weights[exists], finals))
