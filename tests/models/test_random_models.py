"""Whole random models give stock's values, gradients, buffers and strides."""

import pytest

from tests.models.comparison import check_case, draw_valid_case

GROUP_SIZE = 20
# Capturing a model takes several times as long as running it.
GROUP_COUNTS = {"nn": 10, "accelerate": 3}


@pytest.mark.parametrize(
    ("frontend", "seed"),
    [(frontend, seed) for frontend, count in GROUP_COUNTS.items() for seed in range(count)],
)
def test_random_models_match_stock(frontend, seed):
    """`python -m tests.models.fuzz --seed SEED --cases 20` checks the same models."""
    results = [check_case(draw_valid_case(seed, index), frontend) for index in range(GROUP_SIZE)]
    # A few models hold no op of fastcnn's, or only ones below the launch threshold.
    for kernel_names_by_model in zip(*results, strict=True):
        assert sum(map(bool, kernel_names_by_model)) >= 0.7 * GROUP_SIZE
        assert "cpu/norm" in set.union(*kernel_names_by_model)


@pytest.mark.parametrize(("index", "frontend"), [(223, "accelerate"), (398, "nn"), (1742, "nn")])
def test_models_with_unusual_size_one_strides(index, frontend):
    assert any(check_case(draw_valid_case(0, index), frontend))
