"""Transcripts as people write them: parsing, reading numbers aloud, and tokenizing."""
