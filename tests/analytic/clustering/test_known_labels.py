"""Fitting with some or all of the rows' classes known."""

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bayestwin.analytic import GaussianMixture
from helpers import IRIS, simulate_clusters

FLOWERS = pd.read_csv(IRIS)
X = FLOWERS.drop(columns="species")
SPECIES = FLOWERS["species"]
PARTIAL_LABELS = SPECIES.where(FLOWERS.index % 10 == 0)


def test_with_every_label_it_is_discriminant_analysis():
    linear = GaussianMixture(covariance_type="EEE").fit(X[20:], labels=SPECIES[20:])
    sklearn_fit = LinearDiscriminantAnalysis(solver="lsqr").fit(X[20:], SPECIES[20:])
    assert_allclose(linear.predict_proba(X), sklearn_fit.predict_proba(X), atol=1e-9)
    assert list(linear.predict(X)) == list(sklearn_fit.predict(X))
    quadratic = GaussianMixture(3).fit(X, labels=SPECIES)
    assert_allclose(quadratic.covariances_, [np.cov(rows.T, ddof=0) for _, rows in X.groupby(SPECIES)])


def test_a_few_labels_name_the_clusters_and_are_kept():
    labels = PARTIAL_LABELS.mask(FLOWERS.index == 0, "virginica")  # an incorrect label
    predicted = GaussianMixture(random_state=0).fit_predict(X, labels=labels)
    assert list(predicted[::10]) == list(labels[::10]) and np.mean(predicted[50:] == SPECIES[50:]) > 0.8
    assert np.mean(GaussianMixture(random_state=0).fit(X, labels=PARTIAL_LABELS).predict(X) == SPECIES) > 0.95


def test_every_encoding_of_an_unknown_label_gives_the_same_fit():
    codes = np.where(PARTIAL_LABELS.isna(), -1, np.arange(150) // 50)
    encodings = [
        PARTIAL_LABELS,
        PARTIAL_LABELS.fillna(""),
        PARTIAL_LABELS.astype("category"),
        PARTIAL_LABELS.tolist(),
        codes,
        np.ma.masked_less(codes, 0),
    ]
    encodings += [np.where(codes < 0, np.nan, codes), pd.Series(codes, dtype="Int64").mask(codes < 0)]
    fits = [GaussianMixture(3, n_init=2, random_state=0).fit(X, labels=encoding) for encoding in encodings]
    assert len({fit.log_likelihood_ for fit in fits}) == 1 and list(fits[4].classes_) == [0, 1, 2]


def test_a_further_cluster_is_found_among_the_unlabelled_rows():
    fitted = GaussianMixture(3, random_state=0).fit(X, labels=PARTIAL_LABELS.mask(SPECIES == "setosa"))
    assert list(fitted.classes_) == ["versicolor", "virginica", "cluster 2"]
    assert set(fitted.predict(X[:50])) == {"cluster 2"}


def test_a_few_labels_in_a_large_table_and_on_dask():
    table = pd.DataFrame(simulate_clusters(0, 30_000), columns=["a", "b"])
    table["name"] = pd.Series(["z", "y", "x"] * 2)
    local = GaussianMixture(3, random_state=0).fit(table[["a", "b"]], labels=table["name"])
    assert list(local.means_[:, 0].round()) == [8, 4, 0]
    lazy = dask.dataframe.from_pandas(table, npartitions=2)
    on_dask = GaussianMixture(3, random_state=0).fit(lazy[["a", "b"]], labels=lazy["name"])
    assert_allclose(on_dask.means_, local.means_, atol=1e-8)
    assert list(on_dask.predict(lazy[["a", "b"]]).compute()[:3]) == ["z", "y", "x"]


@pytest.mark.parametrize(
    ("components", "labels", "message"),
    [
        ("auto", PARTIAL_LABELS.where(PARTIAL_LABELS == "setosa"), "got 1, 'setosa'"),
        ("auto", [None] * 150, "got 0"),
        (2, PARTIAL_LABELS, "3 classes, too many for 2"),
        (4, SPECIES, "every row has a label"),
        (3, PARTIAL_LABELS[:149], "150 rows, but there are 149 labels"),
        (3, np.ones((150, 2)), "one entry for each row"),
    ],
)
def test_invalid_labels_are_an_error(components, labels, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(components).fit(X, labels=labels)
