"""Peers that may be absent, and plain torch as a peer."""

import functools
import importlib
import sys

import numpy as np
import torch


@functools.cache
def _optional(module, name, advice):
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        print(f"{name} is left out ({error}): {advice}", file=sys.stderr)
        return None


def torchaudio_functional():
    return _optional("torchaudio.functional", "torchaudio", "install the one of torch's version")


def transformers():
    return _optional("transformers", "transformers", 'run pip install ".[speech]"')


def nemo_transducers():
    # numba-cuda asks for a name that numpy 2.5 dropped.
    vars(np).setdefault("row_stack", np.vstack)
    advice = "install numba-cuda, and put its folder nemo/collections/asr/parts/numba on the path"
    return _optional("nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch", "NeMo", advice)


def nemo_label_looping():
    return _optional("nemo.collections.asr.parts.submodules.transducer_decoding", "NeMo", "install nemo_toolkit[asr]")


def kaldi_decoder():
    return _optional("kaldi_decoder", "Kaldi", "install kaldi-decoder and kaldifst")


def torchaudio_decoders():
    return _optional("torchaudio.models.decoder", "torchaudio", "install the one of torch's version")


def pyctcdecode():
    advice = "install kenlm and pygtrie, and pyctcdecode with --no-deps"
    return _optional("kenlm", "pyctcdecode", advice) and _optional("pyctcdecode", "pyctcdecode", advice)


def flashlight():
    found = _optional("flashlight.lib.text.decoder.kenlm", "Flashlight", "install flashlight-text")
    return found and importlib.import_module("flashlight.lib.text.dictionary") and sys.modules["flashlight.lib.text"]


def ctc_segmentation():
    return _optional("ctc_segmentation", "ctc-segmentation", "install ctc-segmentation")


def kenlm():
    return _optional("kenlm", "KenLM", "install kenlm, and put its lmplz and build_binary on the PATH")


def riva_decoder():
    return _optional("riva.asrlib.decoder.python_decoder", "Riva", "install riva-asrlib-decoder")


def eager_and_compiled(function):
    """The compiled form is made anew, for one shape and the present number of threads."""
    torch.compiler.reset()
    return {"torch": function, "torch.compile": torch.compile(function, dynamic=False)}
