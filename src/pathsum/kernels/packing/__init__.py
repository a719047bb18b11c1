"""Contiguous copies."""
