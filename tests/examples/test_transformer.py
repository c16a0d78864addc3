"""The transformer of the examples: it is PyTorch's, and it learns."""

import pytest
import transformer
import transformer_step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_loss_gradients_and_steps_are_pytorchs():
    steps = transformer_step.checked_steps((7, 8, 2, 2), count=3, length=3)
    ours, *theirs = (step() for step in steps)
    assert theirs == pytest.approx([ours, ours], rel=1e-4)


def test_it_learns_to_sort():
    assert transformer.main(["--steps=120", "--length=2"]) > 0.9
