"""A model whose `forward` calls each of fastcnn's functions."""

import torch

import fastcnn.nn.functional as F
from fastcnn import nn


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(3, 3, 3, 3))
        self.matrix = nn.Parameter(torch.randn(3, 3))

    def forward(self, x, target):
        x = F.conv2d_relu(F.conv2d(x, self.kernel, padding=2), self.kernel, padding=2)
        x = F.conv2d_relu_pool(x, self.kernel, padding=1, pool="avg")
        x = F.sum_pool2d(F.avg_pool2d(F.max_pool2d(x, 2), 2, 1), 2)
        x = F.dropout(F.adaptive_avg_pool2d(x, 1).flatten(1), training=self.training)
        x = F.linear(F.linear_relu(x, self.matrix), self.matrix)
        return F.cross_entropy(x, target)
