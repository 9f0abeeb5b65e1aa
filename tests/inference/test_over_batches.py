"""Running out of memory makes the batches smaller, and changes no result."""

import pytest
import torch

from hatchrun.models.forward import over_batches

X, Y = torch.arange(100.0).view(50, 2), torch.arange(50)
BATCHES = list(zip(X.split(21), Y.split(21), strict=True))


def step_with_room_for(most):
    def step(x, y):
        if len(x) > most:
            raise MemoryError
        return x.sum(1), 2 * y

    return step


@pytest.mark.parametrize("most", [1, 2, 5, 20, 21])
def test_the_result_is_the_same_in_any_memory(most):
    sums, doubled = over_batches(step_with_room_for(most), iter(BATCHES))
    assert torch.equal(sums, X.sum(1)) and torch.equal(doubled, 2 * Y)


def test_pieces_that_finished_before_memory_ran_out_count_once():
    def step(x, y):
        return step_with_room_for(2 if 40 in y else 11)(x, y)

    assert torch.equal(over_batches(step, iter(BATCHES))[1], 2 * Y)


def test_no_room_for_one_sample_is_an_error():
    with pytest.raises(MemoryError):
        over_batches(step_with_room_for(0), BATCHES)


def test_another_error_is_not_retried():
    sizes = []

    def step(x, _):
        sizes.append(len(x))
        return [x @ torch.ones(3)]

    with pytest.raises(RuntimeError, match="size mismatch"):
        over_batches(step, BATCHES)
    assert sizes == [21]
