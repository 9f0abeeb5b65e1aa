"""A store must never answer for code that would train something else."""

import json

import pytest
import reference_runs

RECORDED = json.loads(reference_runs.FILE.read_text())


@pytest.mark.parametrize("case", reference_runs.CASES)
def test_training_gives_what_was_recorded_under_its_version(cli, no_figures, tmp_path, case):
    found, recorded = reference_runs.run(case, tmp_path), RECORDED[case]
    assert not reference_runs.is_stale(case, recorded, found), (
        "Raise TRAINING_VERSION, and record again."
    )
    assert (found["version"], found["keys"]) == (recorded["version"], recorded["keys"]), (
        "Stored networks will be trained again. If that is meant, run tests/reference_runs.py."
    )


@pytest.mark.parametrize(
    ("constant", "value", "case"),
    [
        ("train.optim.NEWTON_SCHULZ_STEPS", 4, "cli hatch_b fast"),
        ("train.optim.SGD_RATE_FACTOR", 1.27, "cli hatch_b fast"),
        ("train.optim.DROPS", (0.3,), "cli hatch_b paper"),
        ("train.probe_jobs.SLACK", 1.5, "photos hatch_b fast"),
        ("models.zoo.dinov2.ATTENTION_RATE", 2.0, "photos hatch_b fast"),
    ],
)
def test_a_small_change_to_training_is_noticed(
    cli, no_figures, tmp_path, monkeypatch, constant, value, case
):
    monkeypatch.setattr(f"hatchrun.{constant}", value)
    assert reference_runs.is_stale(case, RECORDED[case], reference_runs.run(case, tmp_path))
