"""Writes the fixture of format 3: `python -m tests.compatibility.write_format_3`.

Do not run it once format 3 is released.
"""

import fastcnn
from fastcnn.layers import Dense

from .scenarios import FIXTURE_DIRECTORY, fit_binary_net

if __name__ == "__main__":
    (path := FIXTURE_DIRECTORY / "format-3-checkpoint.safetensors").unlink(missing_ok=True)
    net = fastcnn.CNN([Dense(1)], loss="binary_cross_entropy", seed=0, device="cpu")
    fit_binary_net(net, 2, checkpoint=path)
