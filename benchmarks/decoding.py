"""The WFST workload, and Kaldi's and Riva's decoders on it."""

import functools
import importlib
import lzma
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from pathsum.wfst import Graph

SHARED = Path(os.environ.get("PATHSUM_SHARED", Path(__file__).parents[2] / "shared"))
WORDS = SHARED / "graph" / "words.txt"
SCALES = {"narrow": 1.0, "wide": 0.25}
FRAMES = 400


@functools.cache
def unpacked_graph():
    file = tempfile.NamedTemporaryFile(suffix=".fst")  # noqa: SIM115 (the cache keeps it until the end)
    file.write(lzma.decompress((SHARED / "graph" / "TLG.fst.xz").read_bytes()))
    file.flush()
    return file


@functools.cache
def graph(device):
    return Graph.read(unpacked_graph().name, WORDS, blank=0, separator=4).to(device)


def scores(streams):
    """Each stream is real clips, joined in a seeded random order."""
    clips, random = list(np.load(SHARED / "speech" / "emissions.npz").values()), np.random.default_rng(0)
    joined = (np.concatenate([clips[i] for i in random.permutation(len(clips))[:8]]) for _ in range(streams))
    return torch.tensor(np.stack([rows[:FRAMES] for rows in joined]))


@functools.cache
def kaldi():
    """A function from scaled scores to each stream's words and cost, or None."""
    if (package := peers.kaldi_decoder()) is None:
        return None
    kaldifst = importlib.import_module("kaldifst")
    fst = kaldifst.StdVectorFst.read(unpacked_graph().name)
    decoder = package.FasterDecoder(fst, package.FasterDecoderOptions(beam=17, max_active=10000, min_active=20))

    def decode(batch, _keep_alive=fst):
        for rows in batch:
            decoder.decode(package.DecodableCtc(rows))
            _, _, words, weight = kaldifst.get_linear_symbol_sequence(decoder.get_best_path()[1])
            yield tuple(words), weight.value1 + weight.value2

    return lambda batch: list(decode(batch))


@functools.lru_cache(1)
def riva(lattice_beam):
    """A function from scaled scores on the GPU to each stream's words, or None. It always makes a lattice."""
    if (package := peers.riva_decoder()) is None:
        return None
    config = package.BatchedMappedDecoderCudaConfig()
    config.n_input_per_chunk, online = 50, config.online_opts
    settings = {
        online: {"determinize_lattice": True, "max_batch_size": 256, "num_channels": 512, "frame_shift_seconds": 0.02}
        | {"num_decoder_copy_threads": 2, "num_post_processing_worker_threads": 14},
        online.decoder_opts: {"default_beam": 17.0, "lattice_beam": lattice_beam, "max_active": 10000}
        | {"ntokens_pre_allocated": 10_000_000},
        online.lattice_postprocessor_opts: {"acoustic_scale": 1.0, "lm_scale": 1.0, "word_ins_penalty": 0, "nbest": 1},
    }
    for group, values in settings.items():
        for name, value in values.items():
            setattr(group, name, value)
    decoder = package.BatchedMappedDecoderCuda(config, unpacked_graph().name, str(WORDS), 32)
    return lambda batch: [
        tuple(best[0].words) for best in decoder.decode_nbest(batch, torch.full((len(batch),), batch.shape[1]))
    ]
