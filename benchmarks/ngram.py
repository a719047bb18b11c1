"""An n-gram model beside KenLM: estimating it, loading it, and looking words up.

As a program, it prints a text of so many words.
"""

import functools
import io
import math
import shutil
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch

from benchmarks import peers
from benchmarks.measure import require
from pathsum import cli
from pathsum.search import NgramLM

SHAPE = "n-grams"
CASES = ["estimate", "load ARPA", "open binary", "score a text", "advance 512", "advance 1,000,000"]
ORDER, WORDS, VOCABULARY = 4, 1_000_000, 100_000
_FOLDER = tempfile.TemporaryDirectory(prefix="pathsum-")
TEXT, ARPA, OURS, THEIRS = (Path(_FOLDER.name, name) for name in ("text", "lm.arpa", "lm.ngram", "theirs"))


def sentences(words, seed):
    """Of 20 words, drawn by Zipf's law. Half of the words depend on the one before."""
    chance = np.random.default_rng(seed)
    names = np.array([f"w{i:x}" + "abcdefg"[: i % 8] for i in range(VOCABULARY)], object)
    for _ in range(words // 100_000):
        ids = (VOCABULARY ** chance.random((5000, 20))).astype(int) - 1
        for i in range(1, 20):
            likely = (ids[:, i - 1] * 7919 + chance.geometric(0.4, len(ids))) % VOCABULARY
            ids[:, i] = np.where(chance.random(len(ids)) < 0.5, likely, ids[:, i])
        yield from map(" ".join, names[ids])


def estimate():
    with redirect_stdout(io.StringIO()):
        require(cli.main(["lm", "build", str(TEXT), "--order", str(ORDER), "-o", str(ARPA)]) == 0, "lm build failed")


def run_kenlm(*command):
    subprocess.run(list(map(str, command)), capture_output=True, check=True)


def lmplz():
    run_kenlm("lmplz", "-o", ORDER, "-S", "200M", "-T", _FOLDER.name, "--text", TEXT, "--arpa", THEIRS)


@functools.cache
def model():
    TEXT.write_text("\n".join([*sentences(WORDS, 0), ""]))
    estimate()
    NgramLM(ARPA).save(OURS)
    return NgramLM(OURS)


def load_kenlm(path):
    config = peers.kenlm().Config()
    config.show_progress, config.arpa_complain = False, peers.kenlm().ARPALoadComplain.NONE
    return peers.kenlm().Model(str(path), config)


@functools.cache
def binary(structure):
    run_kenlm("build_binary", structure, ARPA, path := THEIRS.with_name(structure))
    return path


def check(name, theirs):
    for sentence in list(sentences(100_000, 1))[:1000]:
        require(abs(model().score(sentence) - theirs.score(sentence) * math.log(10)) < 1e-3, f"{name} on {sentence}")
    return theirs


def advance(meter, count):
    """The states and words of a new text."""
    lm, text = model(), [sentence.split() for sentence in sentences(1_000_000, 1)]
    words = torch.tensor([lm.word_ids(sentence) for sentence in text])
    states = [torch.full((len(words),), lm.start_state)]
    for column in words.T[:-1]:
        states.append(lm.advance(states[-1], column)[1])
    call = [each.flatten()[:count].to(meter.device) for each in (torch.stack(states, 1), words)]
    lm = lm.to(meter.device)
    expected = [score for sentence in text[:25] for score in lm.word_scores(sentence, eos=False)]
    require(lm.advance(*call)[0][:500].tolist() == expected, "advance and word_scores")
    return {"pathsum": lambda: lm.advance(*call, validate=False)}


def host_calls(case):
    structures = ["probing", "trie"] if peers.kenlm() and shutil.which("build_binary") else []
    if case == "estimate":
        if not structures:
            return {"pathsum": estimate}
        lmplz()
        check("lmplz", load_kenlm(THEIRS))
        return {"pathsum": estimate, "lmplz": lmplz}
    if case == "load ARPA":
        return {"pathsum": lambda: NgramLM(ARPA)} | ({"KenLM": lambda: load_kenlm(ARPA)} if structures else {})
    theirs = {structure: check(structure, load_kenlm(binary(structure))) for structure in structures}
    if case == "open binary":
        calls = {"pathsum": lambda: NgramLM(OURS), "pathsum, verify=False": lambda: NgramLM(OURS, verify=False)}
        return calls | {f"KenLM, {name}": functools.partial(load_kenlm, binary(name)) for name in theirs}
    text = " ".join(sentences(1_000_000, 1))
    model().score("")
    return {"pathsum": functools.partial(model().score, text)} | {
        f"KenLM, {name}": functools.partial(each.score, text) for name, each in theirs.items()
    }


def run(meter, case):
    shape = (f"{model().num_ngrams:,}",)
    if case.startswith("advance"):
        count = int(case.split()[1].replace(",", ""))
        return meter.row(case, shape, None, advance(meter, count)) | {"lookups": count}
    if meter.on_gpu or torch.get_num_threads() > 1:
        return None
    row = meter.row(case, shape, None, host_calls(case))
    if "lmplz" in row["results"]:  # It is another process, which is told how much memory to take.
        row["results"]["lmplz"]["peak_bytes"] = None
    return row | {"lookups": 1_000_000} if case == "score a text" else row


if __name__ == "__main__":
    sys.stdout.writelines(f"{sentence}\n" for sentence in sentences(int(sys.argv[1]), 0))
