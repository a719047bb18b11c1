"""Time pathsum beside its peers, print the tables, and save the results."""

import argparse
import importlib
import json
import platform
import re
import sys
from pathlib import Path

import torch

from benchmarks import tables
from benchmarks.measure import Meter

JOBS = [
    "startup",
    "host",
    "training",
    "ctc",
    "fsa",
    "align",
    "lines",
    "transducer",
    "joiner",
    "logsumexp",
    "topk",
    "beam",
    "generate",
    "transducer_search",
    "transducer_errors",
    "ngram",
    "ctc_search",
    "ctc_errors",
    "wfst",
    "streaming",
    "commands",
    "sweep",
    "joiner_sweep",
    "search_sweep",
]


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"


def metered_rows(job, device, cases):
    rows, all_threads = [], torch.get_num_threads()
    for threads in sorted({1, all_threads}) if device.type == "cpu" else [all_threads]:
        torch.set_num_threads(threads)
        meter = Meter(device)
        for case in cases:
            torch.manual_seed(0)
            if row := job.run(meter, case):
                rows.append(row | {"threads": threads})
    return rows


def run_job(name, device, cases):
    """A job has `run`, which measures one case with a meter, or `rows`, which measures all in its own way."""
    job = importlib.import_module(f"benchmarks.{name}")
    if unknown := set(cases or []) - set(job.CASES):
        raise SystemExit(f"{name} has no case {unknown.pop()!r}: it has {', '.join(job.CASES)}")
    torch.manual_seed(0)
    cases = cases or job.CASES
    rows = metered_rows(job, device, cases) if hasattr(job, "run") else job.rows(device, cases)
    packages = ["pathsum", "torch", "torchaudio", "triton" if device.type == "cuda" else "numba"]
    packages += ["transformers"] * (
        name in ("commands", "generate", "training", "transducer_search", "transducer_errors")
    )
    return {
        "version": 1,
        "device": device.type,
        "hardware": hardware(device),
        "versions": {package: str(sys.modules[package].__version__) for package in packages if package in sys.modules},
        "job": name,
        "shape": getattr(job, "SHAPE", None),
        "rows": rows,
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", metavar="job", nargs="*", help=f"any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--case", action="append", help="run only this case of the job, and save nothing")
    parser.add_argument("--output", type=Path, default=tables.RESULTS, help="the folder for the results")
    parser.add_argument(
        "--tables", action="store_true", help="only write the saved results into the manual, as tables and charts"
    )
    options = parser.parse_args()
    if options.tables:
        for page in tables.PAGES:
            page.write_text(tables.with_current_tables(page), encoding="utf-8")
        importlib.import_module("benchmarks.charts").draw_all()
        return
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()!r}: choose from {', '.join(JOBS)}")
    for name in options.jobs or JOBS:
        run = run_job(name, torch.device(options.device), options.case)
        if not run["rows"]:
            continue
        if not options.case:
            options.output.mkdir(parents=True, exist_ok=True)
            text = json.dumps(run, indent=1, ensure_ascii=False) + "\n"
            (options.output / f"{name}-{options.device}.json").write_text(text, encoding="utf-8")
        print(f"## {name}\n\n{tables.table(run)}\n", flush=True)


if __name__ == "__main__":
    main()
