"""The runner of `make test-gpu`, on stand-ins for its stages."""

import time

import gpu_run

STAGE = """
import os, time
def test_wrong(): assert 1 + 1 == 3
def test_right(record_property): record_property("speed", "7x")
def test_crash(): os._exit(9)
def test_hang(): time.sleep(600)
"""


def test_a_failure_a_crash_and_a_hang_all_reach_the_report(tmp_path):
    (tmp_path / "test_stage.py").write_text(STAGE)
    stages = {
        "whole": gpu_run.run_stage("test_stage.py", None, ["-k", "wrong or right"], tmp_path),
        "crashed": gpu_run.run_stage("test_stage.py", None, [], tmp_path),
        "hung": gpu_run.run_stage("test_stage.py -k hang", time.monotonic() + 0.2, [], tmp_path),
    }
    tallies = [gpu_run.tally(results) for _, results in stages.values()]
    assert tallies == ["1 failed, 1 passed", "2 failed, 1 passed", "1 failed"]
    report = gpu_run.report_of("GPU", stages)
    assert all(text in report for text in ("1 + 1", "- speed: 7x", "ended with status 9", "ran out of time"))
