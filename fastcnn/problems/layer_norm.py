"""Layer norm over the channels of an image, followed by a residual add and an activation."""

from dataclasses import dataclass

from .group_norm import ImageNormProblem


@dataclass(frozen=True, kw_only=True)
class LayerNormProblem(ImageNormProblem):
    """Each statistic covers all channels of one pixel."""

    op_name = "layer_norm"

    @property
    def statistics_per_image(self) -> int:
        return self.pixels
