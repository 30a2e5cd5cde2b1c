"""Compare `GaussianMixture`'s fits with mclust's.

`python -m benchmarks.mclust DIRECTORY` reads DIRECTORY/mclust.csv, which has mclust's `data`, `covariance`,
`components`, `log_likelihood` and `bic` in each row, and a CSV for each table that it names.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris

from bayestwin.analytic import GaussianMixture, NoMaximumError
from benchmarks.timing import print_header, print_row

_MAX_COMPONENTS = 5  # in the models that are fitted one by one
_TOLERANCE = 0.05  # in log-likelihood


def load_table(directory, name):
    """Return the numeric columns of the data set `name` in `directory`, (N, D)."""
    if name == "iris":
        return load_iris().data
    return pd.read_csv(Path(directory, f"{name}.csv")).drop(columns=["cultivar", "Status"], errors="ignore").to_numpy()


def _fit_log_likelihood(x, mclust_fit):
    """Fit the model of `mclust_fit` to `x`, and return its log-likelihood, or −∞ if it has no maximum."""
    model = GaussianMixture(mclust_fit.components, covariance_type=mclust_fit.covariance, noise=False, random_state=0)
    try:
        return model.fit(x).log_likelihood_
    except NoMaximumError:
        return -np.inf


def main(directory):
    """Print one row for each data set in `directory`."""
    print_header("table", "fits", "reached", "exceeded", "mclust's choice", "bayestwin's choice")
    for name, mclust_fits in pd.read_csv(Path(directory, "mclust.csv")).dropna().groupby("data"):
        x = load_table(directory, name)
        mclust_choice = mclust_fits.loc[mclust_fits["bic"].idxmin()]
        mclust_fits = mclust_fits[mclust_fits["components"] <= _MAX_COMPONENTS]
        gains = np.array(
            [_fit_log_likelihood(x, mclust_fit) - mclust_fit.log_likelihood for mclust_fit in mclust_fits.itertuples()]
        )
        fitted = GaussianMixture(random_state=0).fit(x)
        noise = " + noise" if fitted.noise_weight_ > 0 else ""
        print_row(
            name,
            len(gains),
            np.sum(gains > -_TOLERANCE),
            np.sum(gains > _TOLERANCE),
            f"{mclust_choice.covariance}, {mclust_choice.components}: {mclust_choice.bic:.1f}",
            f"{fitted.covariance_type_.code}, {fitted.n_components_}{noise}: {fitted.bic_:.1f}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1])
