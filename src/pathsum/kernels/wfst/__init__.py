"""WFST decoding."""
