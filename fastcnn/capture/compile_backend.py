"""The entry point that `torch.compile(backend="fastcnn")` loads. Nothing else imports it."""

from ..torch_private_dynamo import check_compilations
from . import allow_list
from .rewrite import fastcnn_backend

__all__ = ["fastcnn_backend"]

check_compilations(("fastcnn", fastcnn_backend.__name__), allow_list)
