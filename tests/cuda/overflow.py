"""Collected only by name, under AddressSanitizer, which must end the process."""

import torch


def test_reading_past_a_tensor(emulator):
    emulator.make_mistake("global overflow", torch.zeros(4 * 127))
