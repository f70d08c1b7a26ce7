"""Prepare a public data set: fetch it into RAW where its terms allow that, and shard it into DATA.

    python shards/prepare.py NAME RAW DATA [flags of `fastnoisy shard`]

For the other sets, RAW is your own copy. Run it with an empty RAW to see where to get one.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from torchvision import datasets
from torchvision.datasets.utils import check_integrity, download_url, extract_archive

from fastnoisy import cli


class Download(NamedTuple):
    url: str
    md5: str | None


class PublicSet(NamedTuple):
    downloads: tuple[Download, ...] = ()
    flags: tuple[str, ...] = ()
    by_hand: str = ""


def _idx(kind: type) -> tuple[Download, ...]:
    return tuple(Download(kind.mirrors[0] + name, md5) for name, md5 in kind.resources)


_CIFAR10, _CIFAR100 = (Download(kind.url, kind.tgz_md5) for kind in (datasets.CIFAR10, datasets.CIFAR100))
_HUMAN = "https://raw.githubusercontent.com/UCSC-REAL/cifar-10-100n/main/data/CIFAR-{}_human.pt"
_PHOTOS = ("--max-side", "320")
_CONTROLLED = PublicSet(
    flags=("--label-column", "red_noise_nl_0.3", "--max-side", "400"),
    by_hand="Controlled Noisy Web Labels (Jiang et al. 2020) lists image addresses. Put its split/ folder in RAW, "
    "and the web images and the original set's images anywhere below RAW.",
)
SETS = {
    "mnist": PublicSet(_idx(datasets.MNIST)),
    "fashion-mnist": PublicSet(_idx(datasets.FashionMNIST)),
    "cifar10": PublicSet((_CIFAR10,)),
    "cifar100": PublicSet((_CIFAR100,)),
    # The label files are checked against CIFAR's own labels when they are read.
    "cifar10n": PublicSet((_CIFAR10, Download(_HUMAN.format(10), None)), ("--label-column", "worst")),
    "cifar100n": PublicSet((_CIFAR100, Download(_HUMAN.format(100), None)), ("--label-column", "noisy")),
    "clothing1m": PublicSet(
        flags=_PHOTOS,
        by_hand="Clothing1M (Xiao et al. 2015) is given out by its authors, and may not be passed on. Put its text "
        "lists in RAW, and its image tars in RAW/images. They need not be unpacked.",
    ),
    "webvision": PublicSet(
        by_hand="WebVision (Li et al. 2017) has terms to accept. Unpack its info folder, its training images and its "
        "val images into RAW. Version 2.0 also needs val_filelist.txt there."
    ),
    "food101n": PublicSet(
        flags=_PHOTOS, by_hand="Food-101N (Lee et al. 2018) has terms to accept. RAW is its Food-101N_release folder."
    ),
    "animal10n": PublicSet(
        by_hand="ANIMAL-10N (Song et al. 2019) is given out on request. RAW holds its training and testing folders."
    ),
    "tiny-imagenet": PublicSet(
        by_hand="Tiny ImageNet (Stanford's CS231n) is under ImageNet's terms. Put tiny-imagenet-200.zip in RAW. "
        "It need not be unpacked."
    ),
    "mini-imagenet": _CONTROLLED,
    "stanford-cars": _CONTROLLED,
}


def fetch(download: Download, raw: Path) -> None:
    path = raw / download.url.rpartition("/")[2]
    if not path.exists():
        partial = f"{path.name}.part"
        (raw / partial).unlink(missing_ok=True)
        try:
            download_url(download.url, raw, partial, download.md5)
        except (OSError, RuntimeError) as error:
            sys.exit(f"{download.url} cannot be fetched: {error}. Put the file in {raw} yourself.")
        (raw / partial).replace(path)
    if not check_integrity(path, download.md5):
        sys.exit(f"{path} is not the published file. Delete it, and run this again.")
    if path.name.endswith(".tar.gz"):
        extract_archive(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("name", choices=SETS)
    parser.add_argument("raw", type=Path)
    parser.add_argument("data")
    options, flags = parser.parse_known_args()
    public = SETS[options.name]
    if public.by_hand and not any(options.raw.glob("*")):
        sys.exit(public.by_hand)
    for download in public.downloads:
        fetch(download, options.raw)
    cli.main(["shard", str(options.raw), options.data, *public.flags, *flags])


if __name__ == "__main__":
    main()
