"""The shared clips as two CTC models score them, and the peers of the CTC search."""

import functools
import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import peers
from benchmarks.decoding import SHARED
from pathsum.search import NgramLM
from pathsum.text.vocabulary import Vocabulary

PARAKEET = "nvidia/parakeet-ctc-0.6b"
PARAKEET_SCORES = Path(os.environ.get("PATHSUM_PARAKEET_SCORES", Path.home() / ".cache/pathsum/parakeet-ctc-0.6b.npz"))
ARPA = SHARED / "graph" / "lm.arpa.gz"


class Clips(NamedTuple):
    """The blank is the first token."""

    tokens: list[str]
    scores: dict[str, torch.Tensor]
    frames_a_second: float

    def padded(self, names):
        rows = [self.scores[name] for name in names]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), list(map(len, rows))

    def joined(self, batch, seconds):
        """Each utterance is real clips, joined in a seeded random order."""
        clips, random = list(self.scores.values()), np.random.default_rng(0)
        orders = [random.permutation(len(clips))[:8] for _ in range(batch)]
        return torch.stack(
            [torch.cat([clips[i] for i in order])[: round(seconds * self.frames_a_second)] for order in orders]
        )

    def greedy(self, name):
        return Vocabulary.from_tokens(self.tokens).text(self.scores[name].argmax(1).unique_consecutive().tolist())


def _run_parakeet():
    from pathsum.speech import read_audio

    processor = peers.transformers().AutoProcessor.from_pretrained(PARAKEET)
    model, scores = peers.transformers().AutoModelForCTC.from_pretrained(PARAKEET, dtype=torch.float32), {}
    for path in sorted((SHARED / "speech" / "audio").glob("*.flac")):
        with torch.inference_mode():
            logits = model(**processor(read_audio(path, 16000), sampling_rate=16000, return_tensors="pt")).logits
        scores[path.stem] = logits[0].log_softmax(-1).roll(1, -1).numpy()
    tokens = processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    PARAKEET_SCORES.parent.mkdir(parents=True, exist_ok=True)
    np.savez(PARAKEET_SCORES, tokens=np.roll(tokens, 1), **scores)


@functools.cache
def clips(model):
    """Parakeet is run once, and its scores are kept."""
    if model == "wav2vec 2.0":
        tokens = (SHARED / "speech" / "tokens.txt").read_text().split()[::2]
        stored, rate = dict(np.load(SHARED / "speech" / "emissions.npz")), 50
    else:
        if not PARAKEET_SCORES.exists():
            _run_parakeet()
        stored, rate = dict(np.load(PARAKEET_SCORES)), 12.5
        tokens = stored.pop("tokens").tolist()
    return Clips(tokens, {name: torch.from_numpy(stored[name]) for name in sorted(stored)}, rate)


@functools.cache
def language_model():
    return NgramLM(ARPA)


@functools.cache
def boost_lists():
    return json.loads((SHARED / "speech" / "boost_lists.json").read_text())


@functools.cache
def distractors():
    return (SHARED / "speech" / "distractors.txt").read_text().split()


@functools.cache
def _plain_arpa(is_lower_case):
    """The peers match letter case."""
    file, text = tempfile.NamedTemporaryFile(suffix=".arpa"), gzip.decompress(ARPA.read_bytes())  # noqa: SIM115
    file.write(text.lower() if is_lower_case else text)
    file.flush()
    return file


def pyctcdecode(tokens):
    """Its decoder with the model, or None."""
    if (package := peers.pyctcdecode()) is None:
        return None
    labels = ["", *(" " if token == "|" else token for token in tokens[1:])]
    return package.build_ctcdecoder(labels, _plain_arpa("e" in tokens).name)


def flashlight(tokens, beam_size, num_tokens, threshold, lm_weight, word_bonus):
    """A function from one utterance's characters' scores to its text, or None. It is torchaudio's `ctc_decoder`."""
    if (package := peers.flashlight()) is None:
        return None
    decoder, separator = package.decoder, tokens.index("|")
    words = [word for word in language_model().words if word[0] != "<"]
    model = decoder.kenlm.KenLM(_plain_arpa(False).name, package.dictionary.Dictionary([*words, "<unk>"]))
    trie, start = decoder.Trie(len(tokens), separator), model.start(False)
    for i, word in enumerate(words):
        trie.insert([*map(tokens.index, word), separator], i, model.score(start, i)[1])
    trie.smear(decoder.SmearingMode.MAX)
    options = decoder.LexiconDecoderOptions(
        beam_size,
        num_tokens,
        threshold,
        lm_weight * np.log(10),
        word_bonus,
        -np.inf,
        0,
        False,
        decoder.CriterionType.CTC,
    )
    search = decoder.LexiconDecoder(options, trie, model, separator, 0, len(words), [], False)

    def text(scores):
        found = search.decode(scores.data_ptr(), *scores.shape)
        return " ".join(words[word] for word in found[0].words if word >= 0)

    return text
