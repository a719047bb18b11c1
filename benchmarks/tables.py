"""Saved results as Markdown: on the terminal, and between the markers in the pages."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "docs" / "performance.md", ROOT / "benchmarks" / "README.md"]
CHARTS = ROOT / "docs" / "charts"
CLOCKS = {"cuda": {"GPU": "gpu_seconds", "wall": "wall_seconds"}, "cpu": {"time": "wall_seconds"}}
HEADLINES = {
    "Training step, Parakeet TDT 0.6B": ("training", "Parakeet TDT 0.6B"),
    "CTC loss, characters": ("ctc", "char"),
    "CTC loss, 1,024 subwords": ("ctc", "bpe"),
    "CTC loss, 1,000 labels": ("ctc", "long"),
    "RNN-T loss, 500 subwords": ("transducer", "bpe"),
    "Joiner and RNN-T loss, fused": ("joiner", "exact"),
    "Sum over a sparse graph": ("fsa", "sparse"),
    "Alignment, 10 seconds": ("align", "10 s"),
    "Alignment, 5 minutes": ("align", "5 min"),
    "Alignment, 1 hour": ("align", "1 hour"),
    "Top-8 of 64 × 128,000": ("topk", "small batch"),
    "Beam step, 128 × 5 × 256,000": ("beam", "large"),
    "Greedy TDT search, 32 × 15 s": ("transducer_search", "TDT"),
    "CTC beam search": ("ctc_search", "characters, no model"),
    "CTC beam search with a trigram": ("ctc_search", "characters, trigram"),
    "WFST decoding, narrow": ("wfst", "narrow"),
    "WFST decoding, wide": ("wfst", "wide"),
}
NOT_PEERS = ("pathsum", "the encoder alone")


def _digits(value):
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.1f}" if value >= 9.95 else f"{value:.2f}"


def _time(seconds):
    if seconds is None:
        return "–"
    unit, size = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{_digits(seconds / size)} {unit}"


def _markdown(header, lines):
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *lines])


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
        "G arcs/s": "arcs" in row and _digits(row["arcs"] / result["wall_seconds"] / 1e9),
        "million lookups/s": "lookups" in row and _digits(row["lookups"] / result["wall_seconds"] / 1e6),
        "99th percentile": result.get("p99_seconds") and _time(result["p99_seconds"]),
        "floor": row["floor_seconds"] and _time(row["floor_seconds"]) if result is ours else None,
        "peak MB": None if result["peak_bytes"] is None else _digits(result["peak_bytes"] / 1e6),
        "error": None if result["error"] is None else f"{result['error']:.1e}",
        "search": f"{result['search_share']:.0%}" if "search_share" in result else None,
    }


def _startup_cells(row):
    return {"": f"`{row['case']}`", "cold cache": _time(row.get("cold_seconds")), "warm": _time(row["warm_seconds"])}


def _host_cells(row):
    launches = row.get("launches")
    return {
        "": row["case"],
        "pathsum": _time(row["seconds"]),
        "launches": launches,
        "each": launches and _time(row["seconds"] / launches),
        "torch or torchaudio": _time(row["peer_seconds"]),
    }


def _sweep_cells(row):
    points = zip(row["sizes"], row["seconds"], row["peer_seconds"], strict=True)
    times = ", ".join(f"{size}: {_time(ours)} ({_digits(peer / ours)}×)" for size, ours, peer in points)
    return {"": row["case"], "layout": row["layout"], "size: time (the peer's ÷ ours)": times}


def _search_sweep_cells(row):
    points = zip(row["sizes"], row["seconds"], strict=True)
    return {"": row["case"], "size: time": "; ".join(f"{size:,}: {_time(seconds)}" for size, seconds in points)}


def _error_cells(row):
    (errors, missed), (tuning_errors, tuning_missed) = row["errors"]
    counts = {"held out: word errors": errors, "rare words missed": missed, "other errors": errors - missed}
    counts |= {"tuning half: word errors": tuning_errors, "rare missed": tuning_missed}
    return {"model": row["case"], "search": row["search"]} | {title: str(count) for title, count in counts.items()}


def _caption(run):
    return f"{run['hardware']}; {', '.join(f'{name} {version}' for name, version in run['versions'].items())}."


def table(run):
    """One job on one device."""
    kinds = {"startup": _startup_cells, "host": _host_cells, "sweep": _sweep_cells, "joiner_sweep": _sweep_cells}
    kinds |= dict.fromkeys(["ctc_errors", "transducer_errors"], _error_cells) | {"search_sweep": _search_sweep_cells}
    if own := kinds.get(run["job"]):
        lines = list(map(own, run["rows"]))
    else:
        lines = [_cells(run, row, name) for row in run["rows"] for name in row["results"]]
    header = [title for title in lines[0] if any(line[title] for line in lines)]
    return f"{_markdown(header, [[line[title] or '' for title in header] for line in lines])}\n\n{_caption(run)}"


def saved(name):
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def _results(job, case, device):
    """On the CPU, those of one thread; training has none there."""
    if (job, device) == ("training", "cpu"):
        return {"pathsum": {"wall_seconds": None}}
    return next(row for row in saved(f"{job}-{device}")["rows"] if row["case"] == case)["results"]


def headlines():
    """Our own times and memory, for the chart's bars."""
    lines = []
    for title, (job, case) in HEADLINES.items():
        gpu, cpu = (_results(job, case, device)["pathsum"] for device in CLOCKS)
        times = gpu["gpu_seconds"], gpu["wall_seconds"], cpu["wall_seconds"]
        lines.append([title, *map(_time, times), _digits(gpu["peak_bytes"] / 1e6)])
    files = [path for job, _ in HEADLINES.values() for path in sorted(RESULTS.glob(f"{job}-*.json"))]
    hardware = dict.fromkeys(saved(path.stem)["hardware"] for path in files)
    return f"{_markdown(['', 'GPU', 'wall', 'one CPU core', 'peak MB on the GPU'], lines)}\n\n{'; '.join(hardware)}."


def _against_fastest(results, clock):
    """The fastest peer's time over ours, and that in words. It is 1, without words, if a side has no such time."""
    peers = [(each[clock], name) for name, each in results.items() if each[clock] and not name.startswith(NOT_PEERS)]
    if not results["pathsum"][clock] or not peers:
        return 1, ""
    ratio = min(peers)[0] / results["pathsum"][clock]
    return ratio, f"{_digits(ratio)}× {min(peers)[1]}"


def speedups():
    """For each way of timing, a bar for each headline."""
    gpu = " or ".join(sorted({saved(f"{job}-cuda")["hardware"].split()[1] for job, _ in HEADLINES.values()}))
    columns = {
        f"{gpu}, wall time": ("cuda", "wall_seconds"),
        "one CPU core, wall time": ("cpu", "wall_seconds"),
    }
    return {
        title: [_against_fastest(_results(job, case, device), clock) for job, case in HEADLINES.values()]
        for title, (device, clock) in columns.items()
    }


def with_current_tables(page):
    """A page's text with everything between `<!-- table: NAME -->` and `<!-- end -->` made anew."""

    def fill(match):
        contents = headlines() if match[1] == "headlines" else table(saved(match[1]))
        return f"<!-- table: {match[1]} -->\n{contents}\n<!-- end -->"

    return re.sub(r"<!-- table: (\S+) -->.*?<!-- end -->", fill, page.read_text(encoding="utf-8"), flags=re.DOTALL)
