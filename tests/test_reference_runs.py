"""A store must never answer for code that would train something else."""

import json

import pytest
import reference_runs

RECORDED = json.loads(reference_runs.FILE.read_text())


@pytest.mark.parametrize("case", reference_runs.CASES)
def test_training_gives_what_was_recorded_under_its_version(cli, no_figures, tmp_path, case):
    found, recorded = reference_runs.run(case, tmp_path), RECORDED[case]
    assert not reference_runs.is_stale(recorded, found), "Raise TRAINING_VERSION, and record again."
    assert (found["version"], found["keys"]) == (recorded["version"], recorded["keys"]), (
        "Stored networks will be trained again. If that is meant, run tests/reference_runs.py."
    )


@pytest.mark.parametrize(
    ("constant", "value"),
    [("NEWTON_SCHULZ_STEPS", 4), ("SGD_RATE_FACTOR", 1.27), ("DROPS", (0.3,))],
)
def test_a_small_change_to_training_is_noticed(
    cli, no_figures, tmp_path, monkeypatch, constant, value
):
    monkeypatch.setattr(f"hatchrun.train.optim.{constant}", value)
    case = f"cli hatch_b {'paper' if constant == 'DROPS' else 'fast'}"
    assert reference_runs.is_stale(RECORDED[case], reference_runs.run(case, tmp_path))
