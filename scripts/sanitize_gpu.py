#!/usr/bin/env python3
"""Runs a wheel's GPU kernels under compute-sanitizer, and fails on any finding or timeout.

The host needs what scripts/gpu_host.sh needs, and compute-sanitizer and cuobjdump on its PATH.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOUR = [sys.executable, str(ROOT / "tests" / "python" / "kernel_tour.py")]

# For each group of kernels: its environment, and a part of the mangled names to check. The Hopper groups need
# not check the codecs that make their operands.
GROUPS = {
    "hopper": ({"HEMIBIT_CUDA_SMS": "16"}, "hemibit4cuda4sm90"),
    "multicast": ({}, "hemibit4cuda4sm90"),
    "portable": ({}, "hemibit"),
}
# For each tool: its options, and the number of processes for each group.
TOOLS = {
    "memcheck": (["--padding", "256", "--report-api-errors", "no"], (2, 1, 2)),
    "racecheck": ([], (4, 2, 1)),
    "synccheck": ([], (2, 1, 1)),
}
CLEAN = r"ERROR SUMMARY: 0 errors|RACECHECK SUMMARY: 0 hazards"


@dataclass
class Job:
    name: str
    command: list[str]
    environment: dict[str, str]
    success: str = ""
    """A pattern that the log must have."""


def passes(job: Job, out: Path, timeout: float) -> bool:
    log, start = out / f"{job.name}.log", time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            job.command, stdout=file, stderr=file, env=os.environ | job.environment, start_new_session=True
        )
        try:
            verdict = "FAILED" if process.wait(timeout) else "ok"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = "TIMED OUT"
    text = log.read_text(errors="replace")
    if verdict == "ok" and not re.search(job.success, text):
        verdict = "FAILED"
    lines = text.splitlines() or [""]
    findings = [line for line in lines[:-1] if line.startswith("========= ")][1:4]
    shown = lines[-1:] if verdict == "ok" else findings + lines[-1:]
    summary = "\n    ".join(line[:200] for line in shown)
    print(f"{job.name}: {verdict} after {time.monotonic() - start:.0f} s  {summary}", flush=True)
    return verdict == "ok"


def sanitizer_jobs(tool: str, out: Path, spread: int) -> list[Job]:
    options, processes = TOOLS[tool]
    common = ["--error-exitcode", "1", "--launch-timeout", "0", "--show-backtrace", "no"]
    # PyTorch's allocator would hide an access that strays into a neighbouring tensor.
    exact = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
    jobs = []
    for (group, (environment, kernels)), count in zip(GROUPS.items(), processes, strict=True):
        checker = ["compute-sanitizer", "--tool", tool, *common, *options, "--kernel-name", f"kns={kernels}"]
        for part in range(parts := count * spread):
            command = [*checker, *TOUR, "run", str(out), group, str(part), str(parts)]
            jobs.append(Job(f"{tool}-{group}-{part}", command, environment | exact, CLEAN))
    return jobs


def plain_job(command: str, out: Path, group: str) -> Job:
    return Job(f"{command}-{group}", [*TOUR, command, str(out), group], GROUPS[group][0])


def report_census(out: Path) -> bool:
    """Lists the kernels that no group both launched and let through its filter. Returns whether any was."""
    checked: set[str] = set()
    for group, (_, name_part) in GROUPS.items():
        record = json.loads((out / f"{group}-census.json").read_text())
        checked.update(name for name in record["launched"] if name_part in name)
    missed = sorted(readable for name, readable in record["all"].items() if name not in checked)
    (out / "not-launched.txt").write_text("".join(f"{name}\n" for name in missed))
    print(f"{len(checked)} kernels were checked; not-launched.txt lists the other {len(missed)}.")
    return bool(checked)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path, help="from `make wheel`; for racecheck, `make racecheck-wheel`")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "sanitize_gpu", help="where the logs go")
    parser.add_argument(
        "--tool", action="append", choices=TOOLS, help="may be repeated; default: memcheck and synccheck"
    )
    parser.add_argument("--timeout", type=float, default=90, help="seconds for each process")
    arguments = parser.parse_args()
    tools = list(dict.fromkeys(arguments.tool or ["memcheck", "synccheck"]))
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)

    def run(jobs: list[Job]) -> list[bool]:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(partial(passes, out=out, timeout=arguments.timeout), jobs))

    with tempfile.TemporaryDirectory() as site:
        install = [
            "install",
            "--quiet",
            "--no-index",
            "--no-deps",
            "--root-user-action=ignore",
            "--target",
            site,
        ]
        subprocess.run([sys.executable, "-m", "pip", *install, arguments.wheel], check=True)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        os.environ.update(OMP_NUM_THREADS="1", PYTHONUNBUFFERED="1")
        if not all(run([plain_job("plan", out, group) for group in ("hopper", "multicast")])):
            return 1
        jobs = [job for tool in tools for job in sanitizer_jobs(tool, out, len(TOOLS) // len(tools))]
        results = run(jobs + [plain_job("census", out, group) for group in GROUPS])
    is_counted = all(results[len(jobs) :]) and report_census(out)
    print(f"{sum(results[: len(jobs)])} of {len(jobs)} sanitized processes were clean; see {out}.")
    return 0 if all(results) and is_counted else 1


if __name__ == "__main__":
    sys.exit(main())
