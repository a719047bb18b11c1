"""Graphs in files: OpenFst's binary and text forms, and our own."""
