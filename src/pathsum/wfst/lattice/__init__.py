"""Lattices: n-best lists, confidences, oracle errors and files."""

from pathsum.wfst.lattice.lattice import MAX_ALTERNATIVES, Alternative, Lattice

__all__ = ["MAX_ALTERNATIVES", "Alternative", "Lattice"]
