"""The simple loss as both back ends see it.

A node's softmax over am[t] + lm[u] is the product of the two rows' powers, each taken below its own peak, over their
dot product. So the normalisers of all nodes are one matrix product, and so is each gradient. Where two rows favour
different tokens by far that product underflows, and such a node is summed directly.

The `am_only_scale` term of an arc is its token's score in `am`, plus an offset that couples the utterances. The caller
makes those B×T×(U+1)×2 offsets, and differentiates them.

A row of the state's norms holds the product, and its base-2 log or the direct sum's.
"""

from typing import NamedTuple

from torch import Tensor


class Sides(NamedTuple):
    """Contiguous tensors."""

    am: Tensor
    lm: Tensor
    row_norms: Tensor
    """B×(T+U+1)×2: the peak of each row of `am` and then of `lm`, and the base-2 log of its shifted sum."""
