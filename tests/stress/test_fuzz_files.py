"""The file fuzzers of tests/data, for many more seeds."""

import pytest

from tests.data import fuzzing

pytestmark = pytest.mark.stress

FIRST_SEED = 10_000  # Past the default run's.
CASES = {
    fuzzing.fuzz_idx: 50_000,
    fuzzing.fuzz_images: 20_000,
    fuzzing.fuzz_model_bytes: 10_000,
    fuzzing.fuzz_model_headers: 10_000,
    fuzzing.fuzz_model_contents: 10_000,
    fuzzing.fuzz_checkpoints: 3_000,
}


@pytest.mark.parametrize("case", CASES)
def test_a_corrupt_file_is_read_correctly_or_rejected(case, tmp_path):
    outcomes = fuzzing.run_fuzzer(case, tmp_path, range(FIRST_SEED, FIRST_SEED + CASES[case]))
    assert outcomes["read"] > 0 and outcomes["refused"] > CASES[case] / 4
