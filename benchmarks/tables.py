"""Saved results as Markdown: on the terminal, and between the markers in the manual."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", ROOT / "docs" / "performance.md"]
CLOCKS = {"cuda": {"GPU": "gpu_seconds", "wall": "wall_seconds"}, "cpu": {"time": "wall_seconds"}}
HEADLINES = {
    "CTC loss, characters": ("ctc", "char"),
    "CTC loss, 1,024 subwords": ("ctc", "bpe"),
    "CTC loss, 1,000 labels": ("ctc", "long"),
    "RNN-T loss, 500 subwords": ("transducer", "bpe"),
    "Joiner and RNN-T loss, fused": ("joiner", "exact"),
    "Alignment, 64 × 10 s": ("align", "64 × 10 s"),
    "Alignment, 5 minutes": ("align", "5 min"),
    "Alignment, 1 hour": ("align", "1 hour"),
    "Top-8 of 64 × 128,000": ("topk", "small batch"),
    "Beam step, 128 × 5 × 256,000": ("beam", "large"),
    "WFST decoding, narrow": ("wfst", "narrow"),
    "WFST decoding, wide": ("wfst", "wide"),
}


def _digits(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def _time(seconds):
    if seconds is None:
        return "–"
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_digits(seconds / size)} {unit}"


def _markdown(header, lines):
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines])


def _against_fastest(row, clock):
    """Our time, the fastest peer, and its time over ours."""
    ours, *peers = ((result[clock], name) for name, result in row["results"].items())
    peers = [peer for peer in peers if peer[0] and not peer[1].startswith("pathsum")]
    if not ours[0] or not peers:
        return _time(ours[0]), "–", "–"
    return _time(ours[0]), min(peers)[1], f"{_digits(min(peers)[0] / ours[0])}×"


def _cells(run, row, name):
    """One line of a table by column. None is a figure that this line lacks."""
    result, ours = row["results"][name], row["results"]["pathsum"]
    case = f"{row['case']} ({', '.join(map(str, row['shape']))})"
    case += f", {row['threads']} thread{'s' * (row['threads'] > 1)}" if run["device"] == "cpu" else ""
    cells = {f"case ({run['shape']})": case if result is ours else "", "": f"**{name}**" if result is ours else name}
    for title, clock in CLOCKS[run["device"]].items():
        comparable = result is not ours and result[clock] and ours[clock]
        cells[title] = result[clock] and _time(result[clock])
        cells[f"{title} ÷ ours"] = f"{_digits(result[clock] / ours[clock])}×" if comparable else None
    return cells | {
        "frames/s": "frames" in row and _digits(row["frames"] / result["wall_seconds"]),
        "99th percentile": result.get("p99_seconds") and _time(result["p99_seconds"]),
        "floor": row["floor_seconds"] and _time(row["floor_seconds"]) if result is ours else None,
        "peak MB": None if result["peak_bytes"] is None else _digits(result["peak_bytes"] / 1e6),
        "error": None if result["error"] is None else f"{result['error']:.1e}",
        "search": f"{result['search_share']:.0%}" if "search_share" in result else None,
    }


def table(run):
    """One job on one device."""
    lines = [_cells(run, row, name) for row in run["rows"] for name in row["results"]]
    header = [title for title in lines[0] if any(line[title] for line in lines)]
    caption = f"{run['hardware']}; {', '.join(f'{name} {version}' for name, version in run['versions'].items())}."
    if run["first_call_seconds"]:
        cold, warm = map(_time, run["first_call_seconds"])
        caption += f" First call: {cold} with a cold compile cache, {warm} with a warm one."
    return f"{_markdown(header, [[line[title] or '' for title in header] for line in lines])}\n\n{caption}"


def _saved(name):
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def headline():
    lines = []
    for title, (job, case) in HEADLINES.items():
        gpu, cpu = (next(row for row in _saved(f"{job}-{d}")["rows"] if row["case"] == case) for d in ("cuda", "cpu"))
        cells = map(_against_fastest, (gpu, gpu, cpu), ("gpu_seconds", "wall_seconds", "wall_seconds"))
        lines.append([title, *(time if peer == "–" else f"{time}, **{ratio}** {peer}" for time, peer, ratio in cells)])
    card = _saved("ctc-cuda")["hardware"]
    return _markdown(["against the fastest peer", f"{card}, GPU time", "wall time", "one CPU core"], lines)


def with_current_tables(page):
    """A page's text with everything between `<!-- table: NAME -->` and `<!-- end -->` made anew."""

    def fill(match):
        body = headline() if match[1] == "headline" else table(_saved(match[1]))
        return f"<!-- table: {match[1]} -->\n{body}\n<!-- end -->"

    return re.sub(r"<!-- table: (\S+) -->.*?<!-- end -->", fill, page.read_text(encoding="utf-8"), flags=re.DOTALL)
