"""`make test-gpu`: tests and times the GPU back ends from a checkout, and writes one report.

Each stage is a pytest process of its own with a time limit, so a fault, a crash or a hang costs only that stage.
"""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "backends" / "gpu" / "on_device"
CACHE = ROOT / "build" / "gpu-cache"
REHEARSAL_VARIABLE, RESULTS_VARIABLE = "HF_LOWBIT_REHEARSAL", "HF_LOWBIT_RESULTS"
SECONDS = 570
# The second by which a phase must end, and its stages. These run side by side, so one that times anything is alone.
PHASES = [
    (70, ["test_quick.py"]),
    (200, ["test_operators.py", "test_models.py", *(f"test_conformance.py -k {bits}bit" for bits in range(2, 9))]),
    (300, ["test_grid.py"]),
    (SECONDS, ["test_generate.py"]),
]
PACKAGES = ("torch", "triton", "transformers", "accelerate", "peft", "bitblas")


def pytest_runtest_logreport(report):
    """As a plugin, this file notes each result at once, so that it outlives a stage that is stopped."""
    if report.when == "call" or not report.passed:
        detail = report.longrepr[2] if report.skipped else report.longreprtext[-3000:]
        result = dict(test=report.head_line, outcome=report.outcome, detail=detail, figures=report.user_properties)
        with open(os.environ[RESULTS_VARIABLE], "a") as file:
            print(json.dumps(result), file=file)


def run_stage(stage, deadline, options, folder=TESTS):
    """Its seconds and its results. An end that no test's failure explains is a failure of its own."""
    start, (file, *selection) = time.monotonic(), stage.split()
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w+") as log:
        (notes := Path(scratch, "results")).touch()
        paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        plugins = ["-p", "gpu_run", "-p", "no:cacheprovider", f"--basetemp={scratch}/tmp", "--tb=short"]
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *plugins, folder / file, *selection, *options],
            env={"HF_LOWBIT_CACHE": str(CACHE), **os.environ, **variables, RESULTS_VARIABLE: str(notes)},
            stdout=log,
            stderr=log,
        )
        try:
            ending = f"it ended with status {process.wait(deadline and deadline - start)}"
        except subprocess.TimeoutExpired:
            ending = "it ran out of time"
            process.kill()
        results = [json.loads(line) for line in notes.read_text().splitlines()]
        if process.wait() != any(result["outcome"] == "failed" for result in results):
            log.seek(0)
            results.append(
                dict(test="the stage", outcome="failed", detail=f"{ending}\n{log.read()[-3000:]}", figures=[])
            )
    return time.monotonic() - start, results


def tally(results):
    counts = collections.Counter(result["outcome"] for result in results)
    return ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))


def report_of(title, stages):
    found = {name: [*metadata.distributions(name=name)] for name in PACKAGES}
    versions = ", ".join(f"{name} {each[0].version}" for name, each in found.items() if each)
    lines = [f"# {title}", "", f"Python {sys.version.split()[0]}, {versions}"]
    for stage, (seconds, results) in stages.items():
        lines += ["", f"## {stage}: {tally(results)}, in {seconds:.0f} s", ""]
        for result in results:
            lines += [f"- {name}: {value}" for name, value in result["figures"]]
            if result["outcome"] == "skipped":
                lines.append(f"- `{result['test']}`: {result['detail']}")
            elif result["outcome"] == "failed":
                lines += [f"- **`{result['test']}` failed**", "", "```", result["detail"], "```", ""]
    return "\n".join(lines) + "\n"


def build_operators(hardware):
    import torch
    from gpu_host import OPERATOR_SCHEMES

    from hf_lowbit.backends.selection import build_ahead
    from hf_lowbit.planning.machine.described import resolve_hardware

    os.environ.setdefault("HF_LOWBIT_CACHE", str(CACHE))
    print(*build_ahead(OPERATOR_SCHEMES, torch.float16, resolve_hardware(hardware).gpus), sep="\n")


def main():
    start, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--rehearse", action="store_true", help="run what a CPU can, at small sizes, with no limit")
    parser.add_argument("--full", action="store_true", help="every case and the whole grid, with no time limit")
    parser.add_argument("--build-operators", metavar="HARDWARE", help=f"only build BitBLAS's operators into {CACHE}")
    args = parser.parse_args()
    if args.build_operators:
        return build_operators(args.build_operators)
    if args.rehearse:
        os.environ.update({REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": ""})
        title = "A rehearsal on a CPU, whose figures say nothing of a GPU"
    else:
        import torch

        if not torch.cuda.is_available():
            return "torch sees no GPU. `make test-gpu GPU_FLAGS=--rehearse` runs what a CPU can."
        title = torch.cuda.get_device_name()
    args.report.parent.mkdir(parents=True, exist_ok=True)
    options, done = ["-m", "gpu" if args.full else "gpu and not slow"], {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for end, stages in PHASES:
            deadline = None if args.full or args.rehearse else start + end
            for stage, job in [(stage, pool.submit(run_stage, stage, deadline, options)) for stage in stages]:
                done[stage] = job.result()
                print(f"{stage}: {tally(done[stage][1])}", flush=True)
                args.report.write_text(report_of(title, done))
    print(f"The report is {args.report}")
    return int(any(result["outcome"] == "failed" for _, results in done.values() for result in results))


if __name__ == "__main__":
    sys.exit(main())
