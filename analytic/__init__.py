"""The closed-form models and the estimators built on them. Nothing here imports PyMC, ArviZ or matplotlib."""

from bayestwin.analytic.clustering.data_summary import NoMaximumError
from bayestwin.analytic.clustering.estimator import GaussianMixture
from bayestwin.analytic.clustering.gibbs import gibbs, relabel
from bayestwin.analytic.clustering.intervals import NoIntervalsError
from bayestwin.analytic.clustering.parameters import Mixture, MixturePrior
from bayestwin.analytic.regression.estimator import BasisRegression, ExtrapolationWarning, RegressionWarning
from bayestwin.analytic.regression.priors import GaussianPrior, NormalInverseGammaPrior

__all__ = [
    "BasisRegression",
    "ExtrapolationWarning",
    "GaussianMixture",
    "GaussianPrior",
    "Mixture",
    "MixturePrior",
    "NoIntervalsError",
    "NoMaximumError",
    "NormalInverseGammaPrior",
    "RegressionWarning",
    "gibbs",
    "relabel",
]
