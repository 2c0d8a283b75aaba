"""The CPU pools, under every partition of a problem into tiles and threads."""

import random

import pytest

from tests.support import cases
from tests.support.kernel_harness import check_problem

BANDS, CHANNELS = {"cpu/bands"}, {"cpu/channels"}


def make_random_pool(seed):
    rng = random.Random(seed)

    def draw_pair(*choices):
        return rng.choice(choices), rng.choice(choices)

    kind = rng.choice(("max", "avg"))
    kernel, stride = draw_pair(1, 2, 2, 3, 3, 4, 5), draw_pair(1, 2, 2, 3, 5)
    if kind == "max":
        options = {"dilation": draw_pair(1, 1, 2, 3), "relu": rng.random() < 0.3}
    else:
        options = {"count_include_pad": rng.random() < 0.5, "divisor": rng.choice((None, None, 3))}
    spans = [d * (k - 1) + 1 for k, d in zip(kernel, options.get("dilation", (1, 1)), strict=True)]
    max_extra_size = rng.choice(((3, 3), (20, 20), (150, 30), (12, 400), (60, 180)))
    image = tuple(
        span + rng.randrange(extra) for span, extra in zip(spans, max_extra_size, strict=True)
    )
    channels = rng.choice((1, 2, 3) if image[0] * image[1] > 500 else (1, 3, 5, 9, 16, 35, 70))
    return cases.make_pool(
        kind,
        rng.randint(1, 3),
        channels,
        image,
        kernel,
        stride,
        padding=tuple(rng.randint(0, k // 2) for k in kernel),
        ceil_mode=rng.random() < 0.5,
        channels_last=rng.random() < 0.5,
        **options,
    )


@pytest.mark.parametrize("seed", range(150))
def test_random_windows(isa, set_threads, seed):
    set_threads(1 + seed % 3)
    assert check_problem("cpu", make_random_pool(seed), quick=True, nonfinite=seed % 4 == 0)


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_2x2s2_at_every_remainder_of_the_width(isa, kind):
    for width in [*range(8, 36), 63, 64, 67]:
        problem = cases.make_pool(kind, 1, 2, (4 + width // 2 % 2, width), 2)
        assert "cpu/halving" in check_problem("cpu", problem, quick=True)


@pytest.mark.parametrize(
    ("problem", "names"),
    [
        (cases.make_pool("max", 1, 1, (300, 333), 3, 2, padding=1), BANDS),
        (cases.make_pool("avg", 1, 1, (1, 60_001), (1, 3), (1, 2), padding=(0, 1)), BANDS),
        (cases.make_pool("avg", 1, 1, (60_001, 1), (3, 1), 1, padding=(1, 0)), BANDS),
        (cases.make_pool("max", 1, 16, (2, 2001), 2, channels_last=True), CHANNELS),
        (cases.make_pool("avg", 1, 1, (300, 333), (300, 333)), {"cpu/global"}),
        (cases.make_pool("avg", 1, 3, (150, 161), (150, 161), channels_last=True), {"cpu/global"}),
        (cases.make_pool("avg", 1, 70, (30, 33), (30, 33), channels_last=True), {"cpu/global"}),
    ],
    ids=lambda value: "" if isinstance(value, set) else cases.get_test_id(value),
)
def test_one_image_shared_among_threads(isa, set_threads, problem, names):
    set_threads(3)
    assert check_problem("cpu", problem, quick=True) == names
