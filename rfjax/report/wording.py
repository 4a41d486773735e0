"""The words on a plot: titles of axes, and labels that say how curves differ."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rfjax.report.curves import Curve

_TITLES = {
    "samples_per_dim": "samples per dimension, $m/n$",
    "features_per_dim": "features per dimension, $k/n$",
    "features_per_sample": "features per sample, $k/m$",
    "samples": "training samples",
    "flip": "flip probability",
    "train_error": "training error",
    "train_loss": "training loss",
    "objective": "training objective",
}
_SPELLINGS = {
    "relu": "ReLU",
    "gelu": "GELU",
    "silu": "SiLU",
    "lad": "LAD",
    "huber": "Huber",
    "gaussian": "Gaussian",
}
_NOUNS = {"fit_intercept": "intercept"}


def title(name: str) -> str:
    """An input or a field, as an axis calls it."""
    return _TITLES.get(name, name.replace("_", " "))


def _named(name: str, value: str) -> str:
    if name == "y":
        return title(value)
    return f"{_SPELLINGS.get(value, value.replace('_', ' '))} {_NOUNS.get(name, name)}"


def _numbered(name: str, values: Iterable[float]) -> dict[float, str]:
    """`name = value`, with as many digits as it takes to tell the values apart."""
    values = set(values)
    digits = next((d for d in range(3, 9) if len({f"{v:.{d}g}" for v in values}) == len(values)), 9)
    noun = title(name).rpartition(", ")[2] if name in _TITLES and "per" in name else name
    return {
        value: f"{noun.replace('_', ' ')} = {float(f'{value:.{digits}g}'):g}" for value in values
    }


def _keys(dictionaries: Iterable[dict]) -> list[str]:
    return list(dict.fromkeys(key for dictionary in dictionaries for key in dictionary))


def _differences(curves: Sequence[Curve], skip: str | None) -> list[list[str]]:
    """For each curve, a phrase for every name and number that the curves do not all share."""
    columns: list[dict[Curve, str]] = []
    for name in _keys(curve.names for curve in curves):
        columns.append({c: _named(name, c.names[name]) for c in curves if name in c.names})
    for name in _keys(curve.numbers for curve in curves):
        values = {curve: curve.fixed(name) for curve in curves if name in curve.numbers}
        phrases = _numbered(name, (value for value in values.values() if value is not None))
        column = {}
        for curve, value in values.items():
            if value is not None:
                column[curve] = "" if name == skip else phrases[value]
            elif phrases:  # it follows this curve, and is fixed on another
                column[curve] = f"{'tuned' if curve.tuned else 'varying'} {name.replace('_', ' ')}"
        columns.append(column)
    columns = [column for column in columns if len(set(column.values())) > 1]
    return [[phrase for column in columns if (phrase := column.get(c))] for c in curves]


def describe(curves: Sequence[Curve], skip: str | None = None) -> list[str]:
    """A label for each curve. `skip` is an input that a colour bar shows instead."""
    labels = [", ".join(phrases) for phrases in _differences(curves, skip)]
    for given in {curve.label for curve in curves} - {None}:
        places = [i for i, curve in enumerate(curves) if curve.label == given]
        phrases = _differences([curves[i] for i in places], skip)
        for place, own in zip(places, phrases, strict=True):
            labels[place] = ", ".join([str(given), *own])
    if skip is not None:
        return labels

    # What is still alike differs in something that has no short name, so it gets a number.
    for label, count in Counter(labels).items():
        if count > 1:
            places = [i for i, other in enumerate(labels) if other == label]
            digests = [curves[i].digests for i in places]
            differing = [key for key in _keys(digests) if len({d.get(key) for d in digests}) > 1]
            for number, place in enumerate(places, 1):
                noun = differing[0].replace("_", " ") if differing else "curve"
                labels[place] = ", ".join(filter(None, [label, f"{noun} {number}"]))
    return labels


def describe_runs(groups: Sequence[Sequence[Curve]]) -> dict[Curve, str]:
    """A label for each simulated curve. Those of one problem get different ones."""
    runs = [curve for members in groups for curve in members if curve.simulated]
    differing = [
        key
        for key in _keys(run.settings for run in runs)
        if len({run.settings.get(key) for run in runs}) > 1
    ]
    labels = {}
    for members in groups:
        seen: Counter[str] = Counter()
        for run in (curve for curve in members if curve.simulated):
            settings = [
                _named(key, value) if isinstance(value, str) else f"{key} = {value}"
                for key in differing
                if (value := run.settings.get(key)) is not None
            ]
            label = ", ".join(["simulation", *settings])
            if run.label and run.label != members[0].label:
                label = run.label
            seen[label] += 1
            labels[run] = label if seen[label] == 1 else f"{label} {seen[label]}"
    return labels
