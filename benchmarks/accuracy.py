"""Word errors, lattice oracles and confidences on the shared clips: python -m benchmarks.accuracy"""

import difflib
import importlib
import tempfile

import numpy as np
import torch

from benchmarks import decoding, peers
from pathsum import cli
from pathsum.speech import wer
from pathsum.speech.decoding import greedy_words
from pathsum.text.vocabulary import Vocabulary
from pathsum.wfst import Decoder, Graph

TOKENS = decoding.SHARED / "graph" / "tokens.txt"


def built_graph(folder):
    lm = decoding.SHARED / "graph" / "lm.arpa.gz"
    if cli.main(["graph", "build", "--lm", str(lm), "--tokens", str(TOKENS), "-o", f"{folder}/graph"]):
        raise SystemExit(1)
    return Graph.read(f"{folder}/graph")


def oracle_of_text(lattice, reference, names):
    """For a lattice in OpenFst's text form."""
    lines, places = [line.split() for line in lattice.splitlines()], np.arange(len(reference) + 1)
    rows, has_changed = {lines[0][0]: places}, True
    while has_changed:
        has_changed = False
        for source, target, _, word, *_ in (line for line in lines if len(line) > 2 and line[0] in rows):
            row = rows[source]
            if word != "0":
                row = np.minimum(row + 1, np.append(row[0] + 1, row[:-1] + (np.array(reference) != names[int(word)])))
                row = np.minimum.accumulate(row - places) + places
            has_changed |= target not in rows or (row < rows[target]).any()
            rows[target] = np.minimum(row, rows.get(target, row))
    return min(rows[line[0]][-1] for line in lines if len(line) <= 2)


def kaldis_oracle(package, clips, references):
    fst = importlib.import_module("kaldifst").StdVectorFst.read(decoding.unpacked_graph().name)
    decoder = package.LatticeSimpleDecoder(fst, package.LatticeSimpleDecoderConfig(beam=17, lattice_beam=6))
    for rows, reference in zip(clips, references, strict=True):
        decoder.decode(package.DecodableCtc(rows))
        yield oracle_of_text(decoder.get_raw_lattice()[1].to_str(), reference, decoding.graph("cpu").words)


def report(title, decoder, clips, references):
    errors, oracle, confidences, are_right = 0, 0, [], []
    for rows, reference in zip(clips, references, strict=True):
        (found,) = decoder.decode(torch.tensor(rows)[None])
        words = found.lattice.nbest(1)[0].spellings
        errors = errors + wer.word_errors(reference, words)
        oracle = oracle + found.lattice.oracle_errors(reference)
        blocks = difflib.SequenceMatcher(None, words, reference, autojunk=False).get_matching_blocks()
        are_right += [any(first <= i < first + size for first, _, size in blocks) for i in range(len(words))]
        confidences += found.lattice.confidences()
    right, wrong = (np.array(confidences)[np.array(are_right) == side] for side in (True, False))
    area = (np.sign(right[:, None] - wrong).mean() + 1) / 2
    print(f"{title}: {errors} errors, oracle {oracle}; confidence {right.mean():.2f} if right, ", end="")
    print(f"{wrong.mean():.2f} if wrong, area under the ROC curve {area:.2f}")


def main():
    named = np.load(decoding.SHARED / "speech" / "emissions.npz")
    listed = wer.read_references(decoding.SHARED / "speech" / "text", list(named))
    clips, references = list(named.values()), [[word.upper() for word in words] for words in listed]
    greedy = (
        [word for word, _ in greedy_words(Vocabulary.read(TOKENS), torch.tensor(rows).argmax(1))[0]] for rows in clips
    )
    print(f"greedy: {sum(map(wer.word_errors, references, greedy))} errors in {sum(map(len, references))} words")
    report("the closed graph, scale 1", Decoder(decoding.graph("cpu"), lattice_beam=6), clips, references)
    if package := peers.kaldi_decoder():
        print(f"LatticeSimpleDecoder on it: oracle {sum(kaldis_oracle(package, clips, references))}")
    with tempfile.TemporaryDirectory() as folder:
        graph = built_graph(folder)
        for scale in (1, 2):
            report(
                f"the built graph, scale {scale}",
                Decoder(graph, acoustic_scale=scale, lattice_beam=6),
                clips,
                references,
            )


if __name__ == "__main__":
    main()
