"""Loads datasets from a directory, a system package, a download or the bundled sample."""

import os
from pathlib import Path
from typing import NamedTuple

from .. import cache
from .errors import DataError
from .idx import Dataset, contains_idx_files, idx_folder

TIMEOUT_SECONDS = 30


class DatasetSource(NamedTuple):
    url: str
    checksums: dict[str, str]  # The published MD5 digests, by file name.
    debian_package: str | None = None


SYSTEM_DIRECTORY = Path("/usr/share/datasets")
DATASETS = {
    "fashion-mnist": DatasetSource(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        "dataset-fashion-mnist",
    ),
    "mnist": DatasetSource(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
}


def sample() -> Dataset:
    """The bundled sample of Fashion-MNIST: 200 training and 40 test images of each class."""
    return idx_folder(Path(__file__).with_name("sample"))


def is_idx_source(where: str) -> bool:
    """Whether `load` takes it, or reports it as missing. Any other source is class directories."""
    return where in DATASETS or not Path(where).is_dir() or contains_idx_files(Path(where))


def load(where: str | os.PathLike[str]) -> Dataset:
    """Reads "fashion-mnist", "mnist" or a directory of IDX files, such as "./mnist".

    A named dataset is read from the system's copy if there is one, and otherwise downloaded once.
    """
    if isinstance(where, str) and where in DATASETS:
        system_path = SYSTEM_DIRECTORY / where
        return idx_folder(system_path if system_path.is_dir() else _download_dataset(where))
    if not Path(where).expanduser().is_dir():
        raise DataError(f"{where} is neither a directory nor one of {', '.join(DATASETS)}")
    return idx_folder(where)


def _download_dataset(name: str) -> Path:
    import pooch

    source, directory = DATASETS[name], cache.get_directory() / "data" / name
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    for file_name, checksum in source.checksums.items():
        url = source.url + file_name
        try:
            pooch.retrieve(url, f"md5:{checksum}", file_name, directory, downloader=downloader)
        except (OSError, ValueError) as error:  # The second is a checksum mismatch.
            package = source.debian_package
            package_hint = f", or install Debian's package {package}" if package else ""
            raise DataError(
                f"cannot download {url}: {error}\n"
                f"Get {', '.join(source.checksums)} some other way and put them in {directory}, "
                f"or give the path of a directory that contains them{package_hint}."
            ) from error
    return directory
