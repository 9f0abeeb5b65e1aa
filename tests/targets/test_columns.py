import numpy as np

from hatchrun.targets import Classes

ARRAYS = ["=a.png", "b.png"], ["@x", "é"], np.array([[1.0, 0.0], [0.25, 0.75]]), np.full(2, 0.1)


def test_worked_example():
    assert Classes.columns(
        *ARRAYS,
        sets=np.array([[True, False], [True, True]]),
        unfamiliar=np.array([False, True]),
        decision=np.array(["accept", "unfamiliar"]),
        with_probs=True,
    ) == {
        "path": ["'=a.png", "b.png"],
        "label": ["'@x", "é"],
        "confidence": ["1", "0.75"],
        "entropy": ["0", "0.562335"],
        "mutual_information": ["0", "0.1"],
        "unfamiliar": ["False", "True"],
        "decision": ["accept", "unfamiliar"],
        "set": ['["@x"]', '["é", "@x"]'],
        "p_@x": ["1", "0.25"],
        "p_é": ["0", "0.75"],
    }


def test_only_what_is_given_has_a_column():
    assert " ".join(Classes.columns(*ARRAYS)) == "path label confidence entropy mutual_information"
