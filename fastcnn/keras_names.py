"""Errors that map a name from Keras to its equivalent in the high-level API."""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Mapping

LAYERS = {
    **dict.fromkeys(("Conv2D", "Convolution2D"), "Conv"),
    **dict.fromkeys(("MaxPooling2D", "MaxPool2D"), "MaxPool"),
    **dict.fromkeys(("AveragePooling2D", "AvgPool2D"), "AvgPool"),
    **dict.fromkeys(("GlobalAveragePooling2D", "GlobalAvgPool2D"), "GlobalAvgPool"),
    **dict.fromkeys(("Activation", "ReLU", "Softmax"), "activation= of the previous layer"),
    **dict.fromkeys(("Input", "InputLayer"), "CNN(layers, input_shape=)"),
    **dict.fromkeys(("Rescaling", "Normalization"), "CNN(layers, normalize=)"),
    **dict.fromkeys(("RandomFlip", "RandomRotation", "RandomZoom"), "fit(augment=data.Augment())"),
    **dict.fromkeys(("Conv1D", "Conv2DTranspose", "UpSampling2D"), "a module of fastcnn.nn layers"),
    "BatchNormalization": "BatchNorm",
    "DepthwiseConv2D": "Conv(groups=)",
}
LAYER_ARGUMENTS = {
    "kernel_size": "kernel=",
    "strides": "stride=",
    "pool_size": "size=",
    "dilation_rate": "dilation=",
    "use_bias": "bias=",
    "kernel_initializer": "init=",
    "kernel_regularizer": "fit(weight_decay=)",
    "rate": "p=",
    "epsilon": "eps=",
    "input_shape": "CNN(layers, input_shape=)",
    "data_format": "CNN(layers, layout=)",
}
FIT_ARGUMENTS = {
    **dict.fromkeys(("validation_split", "validation_data"), "validation="),
    "learning_rate": "lr=",
    "global_clipnorm": "clip_grad_norm=",
    "clipnorm": "clip_grad_norm=",
    "initial_epoch": "checkpoint= with resume=True",
    "loss": "CNN(layers, loss=)",
}
METHODS = {
    "compile": "CNN(layers, loss=) and fit(optimizer=, lr=, metrics=)",
    "add": "CNN([...]) with the whole list of layers",
    "predict_classes": "predict",
    "save_weights": "save",
    "load_weights": "fastcnn.load",
    **dict.fromkeys(("get_weights", "set_weights"), "module.state_dict()"),
}


def check_arguments(owner: str, names: Iterable[str], equivalents: Mapping[str, str]) -> None:
    for name in names:
        if name in equivalents:
            raise TypeError(f"{owner} has no Keras argument {name}=: use {equivalents[name]}")


def reject_fit_arguments[**Arguments, Result](
    fit: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    @functools.wraps(fit)
    def call_checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_arguments("fit", kwargs, FIT_ARGUMENTS)
        return fit(*args, **kwargs)

    return call_checked


def make_attribute_error(owner: str, name: str, equivalents: Mapping[str, str]) -> Exception:
    """Returns the error for `__getattr__` to raise."""
    if name not in equivalents:
        return AttributeError(f"{owner!r} has no attribute {name!r}")
    # `from ... import` would replace an AttributeError's message with its own.
    frame = sys._getframe(2)
    is_import = frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]
    error_type = ImportError if is_import else AttributeError
    return error_type(f"{owner} has no Keras name {name}: use {equivalents[name]}")
