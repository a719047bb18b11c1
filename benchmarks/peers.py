"""Peers that may be absent."""

import functools
import importlib
import sys


@functools.cache
def torchaudio_functional():
    try:
        return importlib.import_module("torchaudio.functional")
    except (ImportError, OSError) as error:
        print(f"torchaudio is left out ({error}): install the one of torch's version", file=sys.stderr)
        return None
