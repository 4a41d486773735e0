"""Reference cases, from an independent NumPy and SciPy solver and from published work."""

import json
from pathlib import Path

import rfjax as rf


def load(name):
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def _given(case, *names):
    return {name: case[name] for name in names if name in case}


def teacher_of(case):
    kind = rf.Regression if case["task"] == "regression" else rf.Classification
    return kind(**_given(case, "link", "signal", "offset", "flip", "noise"))


def features_of(case):
    if case["features"] == "random":
        return rf.RandomFeatures(**_given(case, "activation", "features_per_dim", "ensemble"))
    if case["features"] == "covariance":
        return rf.Covariance(case["eigenvalues"], case["alignment"])
    return rf.Isotropic()


def problem_of(case):
    arguments = _given(case, "loss", "samples_per_dim", "ridge", "fit_intercept")
    return rf.Problem(teacher_of(case), features_of(case), **arguments)
