"""WFST decoding of real speech with a trigram graph, from scores to hypotheses, beside Kaldi and Riva."""

from benchmarks import decoding
from benchmarks.measure import require
from pathsum.wfst import Decoder

SHAPE = "streams, frames"
CASES = {
    f"{search}{title}": (search, streams, lattice_beam)
    for title, streams, lattice_beam in [("", 256, None), (", alone", 1, None), (", lattice", 256, 6.0)]
    for search in decoding.SCALES
}
ON_THE_CPU = {"narrow": 64, "wide": 4}
"""The streams that a CPU decodes. Beside a GPU, Kaldi decodes half as many, and its time is scaled up."""


def run(meter, case):
    search, streams, lattice_beam = CASES[case]
    if not meter.on_gpu and streams == 1:
        return None
    streams, scale = streams if meter.on_gpu else ON_THE_CPU[search], decoding.SCALES[search]
    scores = decoding.scores(streams).to(meter.device)
    graph, scaled = decoding.graph(meter.device), scores * scale
    decoder = Decoder(graph, acoustic_scale=scale, lattice_beam=lattice_beam)
    calls = {"pathsum": lambda: decoder.decode(scores)}
    ours = calls["pathsum"]()
    require(ours == calls["pathsum"](), f"two runs of {case}")
    some = scaled[: ON_THE_CPU[search] // 2 if meter.on_gpu else None].cpu().numpy()
    if lattice_beam:
        plain = Decoder(graph, acoustic_scale=scale)
        calls["pathsum, no lattice"] = lambda: plain.decode(scores)
        require(ours == plain.decode(scores), f"{case} and the search without a lattice")
        require(
            all(abs(h.lattice.nbest(1)[0].cost - h.cost) < 0.01 for h in ours), f"the lattices' best paths of {case}"
        )
    elif kaldi := decoding.kaldi():
        calls["Kaldi"] = lambda: kaldi(some)
        # Kaldi's pruning depends on the order of its tokens, so on a rare stream either side finds a better path.
        same = sum(h.words == words and abs(h.cost - cost) < 0.01 for h, (words, cost) in zip(ours, kaldi(some)))  # noqa: B905
        require(same >= 0.9 * len(some), f"Kaldi agrees on only {same} of {len(some)} streams of {case}")
    if meter.on_gpu and (riva := decoding.riva(lattice_beam or 0.5)):
        calls["Riva"] = lambda: riva(scaled)
        same = sum(found.words == words for found, words in zip(ours, riva(scaled), strict=True))
        require(same >= 0.8 * streams, f"Riva agrees on only {same} of {streams} streams of {case}")
    row = meter.row(case, (streams, decoding.FRAMES), None, calls) | {"frames": streams * decoding.FRAMES}
    for name, result in row["results"].items():
        if not name.startswith(
            "pathsum"
        ):  # Their memory is not torch's, and Riva's GPU time leaves out its threads on the host.
            result["peak_bytes"] = result["gpu_seconds"] = None
        if name == "Kaldi":
            result["wall_seconds"] *= streams / len(some)
    return row
