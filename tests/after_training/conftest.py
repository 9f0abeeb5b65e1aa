import pytest
from marked import counted_folder, marked_folder, trained


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """`photos/` for training and `new/`, both in class folders."""
    root = tmp_path_factory.mktemp("marked")
    marked_folder(root / "photos", 330, 0)
    marked_folder(root / "new", 90, 1)
    return root


@pytest.fixture(scope="session")
def saved(home):
    return trained(home / "photos", home / "result", validation=90)


@pytest.fixture(scope="session")
def sheets(tmp_path_factory):
    """`photos/` and `new/` with a sheet each, and an ensemble for each of the other two kinds."""
    root = tmp_path_factory.mktemp("counted")
    counted_folder(root / "photos", 400, 0)
    counted_folder(root / "new", 100, 1)
    common = {"task.labels": "labels.csv", "validation": 100}
    kinds = {"multilabel": ["blue", "green", "red"], "regression": "weight"}
    return root, {
        kind: trained(root / "photos", root / kind, **common, **{"task.columns.label": columns})
        for kind, columns in kinds.items()
    }
