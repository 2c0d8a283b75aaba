"""The generator behind the torch backend's dropout, to which the CUDA kernel is compared."""

import torch

from fastcnn.backends.torch.dropout import generate_philox_words


def test_the_published_vector_for_a_zero_key_and_counter():
    words = generate_philox_words(torch.tensor(0), torch.tensor(0))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_the_upper_halves_of_the_seed_and_the_counter_matter():
    values = torch.tensor([0, 1, 2**32, -(2**63)])
    words = torch.stack([generate_philox_words(seed, values) for seed in values])
    assert words.unique().numel() == words.numel()
