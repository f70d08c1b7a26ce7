"""What is run for each table, at each size, and what the papers report."""

from dataclasses import dataclass, replace
from typing import Any

from benchmarks.papers.runs import Data, Row

SIZES = ("full", "reduced", "tiny")
BASELINES = ("bootstrap", "forward", "coteaching", "pencil", "d2l", "xiao", "elr")
_AUTHORS_DAT = "benchmarks.papers.authors_dat:AuthorsDat"
_VAL = 500
_VERIFIED = 0.05
_NO_AUGMENTATION = {"min_crop_area": 1.0, "eval_crop": 1.0, "flip": False}

# ExpertNet's Tables 1 and 2, by the share of the data and the noise rate: the Amateur's and the Expert's accuracy.
_EXPERTNET = {
    "cifar10": {
        (0.2, 0.2): (67.45, 82.23),
        (0.2, 0.3): (61.06, 75.44),
        (0.2, 0.4): (56.33, 67.88),
        (0.2, 0.5): (50.96, 61.37),
        (1.0, 0.4): (79.53, 84.36),
    },
    "cifar100": {
        (0.2, 0.2): (31.11, 80.74),
        (0.2, 0.3): (26.45, 71.72),
        (0.2, 0.4): (23.12, 61.89),
        (0.2, 0.5): (16.87, 51.01),
        (1.0, 0.4): (53.04, 73.87),
    },
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    rows: list[Row]


def tables(size: str) -> dict[str, Table]:
    is_full = size == "full"
    found = {
        "expertnet-1": _expertnet("cifar10", "Table 1, CIFAR-10", is_full),
        "expertnet-2": _expertnet("cifar100", "Table 2, CIFAR-100", is_full),
        "dat": _dat(is_full),
        "cifar10n": _cifar10n(is_full),
        "fashion": _fashion(is_full),
    }
    if size == "tiny":
        return {name: replace(table, rows=list(map(_tiny, table.rows))) for name, table in found.items()}
    return found


def _expertnet(source: str, title: str, is_full: bool) -> Table:
    """The Amateur hardly depends on the noise rate. So the reduced size trains one, and adapts it to the others."""
    options: dict[str, Any] = {"recipe": f"expertnet-{source}"}
    if not is_full:
        options |= {"model": "pooled_cnn", "epochs": 30}
    rows = {}
    for (share, rate), (amateur, expert) in _EXPERTNET[source].items():
        data = Data(source, min(round(share * 50_000), 50_000 - _VAL), _VAL, f"symmetric:{rate}", verified=1)
        own = options | {"epochs": 30} if share < 1 else options
        rows[share, rate] = Row(f"{share:.0%} of the data", data, own, {"best": amateur, "expert": expert})
    if not is_full:
        for key in (0.2, 0.2), (0.2, 0.3), (0.2, 0.5):
            adapting = options | {"epochs": 1, "lr": 1e-5}
            rows[key] = replace(rows[key], name="the 40% run, adapted", options=adapting, continues=rows[0.2, 0.4])
    return Table(f"ExpertNet's {title}. `best` is the Amateur", ("best", "expert"), list(rows.values()))


def _dat(is_full: bool) -> Table:
    """The authors' asymmetric noise is a pair flip, for which their script has alpha 0.005."""
    options: dict[str, Any] = {"recipe": "dat-cifar10"}
    noises = ["symmetric:0.5", "pair:0.45"]
    if is_full:
        noises += ["symmetric:0.2", "symmetric:0.8"]
    else:
        options |= {"model": "pooled_cnn", "image_size": 16, "epochs": 16}
    rows = []
    for noise in noises:
        data = Data("cifar10", 50_000 - _VAL if is_full else 10_000, _VAL, noise)
        authors = {"alpha": 0.005 if noise.startswith("pair") else 0.05, "beta": 30}
        variants = {"ce": {"method": "ce"}, "the authors' dat": {"method": _AUTHORS_DAT, "dat": authors}, "dat": {}}
        if noise == noises[0]:
            variants |= {
                "dat, alpha 0": {"dat": {"alpha": 0}},
                "dat, no entropy": {"dat": {"entropy": 0}},
                "dat, strict": {"dat": {"strict": True}},
            }
        rows += [Row(name, data, options | own) for name, own in variants.items()]
    return Table("DAT's Figure 2, CIFAR-10. The paper only plots its results", ("best", "last"), rows)


def _cifar10n(is_full: bool) -> Table:
    options: dict[str, Any] = {"pretrained": False, "eval_crop": 0.94}
    if is_full:
        options |= {"model": "resnet18", "image_size": 32, "epochs": 60}
    else:
        options |= {"model": "small_cnn", "image_size": 16, "epochs": 20}
    data = Data("cifar10n", 49_000 if is_full else 5000, 1000, verified=_VERIFIED)
    rows = [Row(method, data, options | {"method": method}) for method in ("ce", "dat", "expertnet", *BASELINES)]
    rows.insert(2, Row("dat", replace(data, verified=0), options | {"method": "dat"}))
    return Table("CIFAR-10N `worst`", ("best", "last", "estimated noise", "true noise"), rows)


def _fashion(is_full: bool) -> Table:
    """Without augmentation cross-entropy memorises. With it, the pair flip is what is left to undo."""
    options: dict[str, Any] = {"pretrained": False}
    if is_full:
        options |= {"model": "resnet18", "image_size": 32, "epochs": 30, "batch_size": 128}
    else:
        options |= {"model": "pooled_cnn", "image_size": 16, "epochs": 15}
    rows = []
    for noise, augmentation in ("symmetric:0.5", _NO_AUGMENTATION), ("pair:0.45", {}):
        for method in ("ce", "dat", *BASELINES):
            data = Data("fashion", 4000, _VAL, noise, verified=_VERIFIED if method == "xiao" else 0)
            rows.append(Row(method, data, options | augmentation | {"method": method}))
    return Table("Fashion-MNIST", ("best", "last", "estimated noise", "true noise"), rows)


def _tiny(row: Row) -> Row:
    """Only the logic is left."""
    data = replace(row.data, train=max(row.data.train // 500, 40), val=10)
    options = row.options | {"model": "small_cnn", "image_size": 8, "epochs": 1}
    return replace(row, data=data, options=options, continues=row.continues and _tiny(row.continues))
