"""Hierarchical models of four data sets in posteriordb, which are read from `BAYESTWIN_REFERENCE_DATA`."""

import json
import os
from pathlib import Path

import numpy as np
import pymc as pm


def load_data(name):
    """Return one data set's arrays by name. Its indices count from 1."""
    path = Path(os.environ["BAYESTWIN_REFERENCE_DATA"], "posteriordb", "hierarchical", f"{name}.json")
    return {key: np.array(value) for key, value in json.loads(path.read_text()).items()}


def build_radon():
    """Return the model of log radon in 919 homes, with a non-centred intercept for each of 85 counties."""
    data = load_data("radon_mn")
    with pm.Model() as model:
        offsets = pm.Normal("offsets", shape=int(data["J"]))
        intercepts = pm.Normal("mean", 0, 10) + pm.HalfNormal("county_sd") * offsets
        means = intercepts[data["county_idx"] - 1] + pm.Normal("slope", 0, 10) * data["floor_measure"]
        pm.Normal("y", means, pm.HalfNormal("noise_sd"), observed=data["log_radon"])
    return model


def build_rat_growth():
    """Return the model of 30 rats' weights, with a centred intercept and slope for each."""
    data = load_data("rats_data")
    rats = data["rat"] - 1
    with pm.Model() as model:
        intercepts = pm.Normal("intercepts", pm.Normal("intercept", 0, 100), pm.HalfFlat("intercept_sd"), shape=30)
        slopes = pm.Normal("slopes", pm.Normal("slope", 0, 100), pm.HalfFlat("slope_sd"), shape=30)
        means = intercepts[rats] + slopes[rats] * (data["x"] - data["xbar"])
        pm.Normal("y", means, pm.HalfFlat("noise_sd"), observed=data["y"])
    return model


def build_pilots():
    """Return the model of 40 recovery rates, with centred crossed effects of 5 groups and 8 scenarios."""
    data = load_data("pilots")
    with pm.Model() as model:
        means = 0
        for name in ("group", "scenario"):
            indices = data[f"{name}_id"] - 1
            mean = pm.Normal(f"{name}_mean", 0, 10)
            sd = pm.Uniform(f"{name}_sd", 0, 100)
            means += pm.Normal(f"{name}_effects", mean, sd, shape=int(indices.max()) + 1)[indices]
        pm.Normal("y", means, pm.Uniform("noise_sd", 0, 100), observed=data["y"])
    return model


def build_seeds():
    """Return the logistic model of germination on 21 plates, with a centred effect for each."""
    data = load_data("seeds_data")
    design = np.column_stack([np.ones(21), data["x1"], data["x2"], data["x1"] * data["x2"]])
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, tau=pm.Gamma("precision", 0.001, 0.001), shape=21)
        logits = design @ pm.Normal("coefficients", 0, 1000, shape=4) + effects
        pm.Binomial("y", data["N"], logit_p=logits, observed=data["n"])
    return model
