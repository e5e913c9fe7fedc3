"""The verdicts of scripts/sanitize_gpu.py, on stand-ins for the sanitizer and the GPU."""

import json
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "sanitize_gpu.py"))


@pytest.mark.parametrize(
    ("program", "verdict"),
    [
        ("echo ========= ERROR SUMMARY: 0 errors", "ok"),
        ("echo ========= ERROR SUMMARY: 0 errors; exit 1", "FAILED"),
        ("echo '========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'", "FAILED"),
        ("true", "FAILED"),
        ("echo ========= ERROR SUMMARY: 0 errors; sleep 60", "TIMED OUT"),
    ],
)
def test_only_a_clean_summary_in_time_passes(tmp_path, capsys, program, verdict):
    job = SCRIPT["Job"]("tool", ["sh", "-c", program], {}, SCRIPT["CLEAN"])
    assert SCRIPT["passes"](job, tmp_path, 0.1 if "sleep" in program else 60) == (verdict == "ok")
    assert capsys.readouterr().out.startswith(f"tool: {verdict} after")


def test_the_census_lists_what_no_group_checked(tmp_path):
    kernels = {
        "hemibit4cuda4sm90a": "gemm",
        "hemibit1b": "filtered out",
        "hemibit1c": "codec",
        "hemibit1d": "idle",
    }
    for group, launched in zip(SCRIPT["GROUPS"], kernels, strict=False):
        (tmp_path / f"{group}-census.json").write_text(json.dumps({"launched": [launched], "all": kernels}))
    assert SCRIPT["report_census"](tmp_path)
    assert (tmp_path / "not-launched.txt").read_text() == "filtered out\nidle\n"
