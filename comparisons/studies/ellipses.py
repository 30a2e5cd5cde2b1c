"""Elongated clusters: a mixture against k-means."""

from sklearn.cluster import KMeans

from bayestwin.analytic import GaussianMixture
from bayestwin.analytic.mixture import e_step, em, m_step
from bayestwin.analytic.numerics.arrays import Array, Indices
from bayestwin.comparisons.estimators.mixtures.compare import compare_mixture
from bayestwin.comparisons.estimators.mixtures.draw_statistics import check_label_recovery
from bayestwin.comparisons.partitions import compute_rand_index
from bayestwin.comparisons.reporting.figures import clusters
from bayestwin.comparisons.studies import ALPHA, Lesson, StudySettings, data, run_as_script, setting
from bayestwin.comparisons.workflow.fits import run_mixture_workflow
from bayestwin.models import mixture as twin


class Settings(StudySettings):
    size: int = setting(120, "the number of points in each of the three clusters", ge=10, le=600)
    length: float = setting(3, "each cluster's sd along its major axis", ge=0.01, le=100)
    width: float = setting(0.45, "its sd along its minor axis; the clusters are 2.7 apart", ge=0.01, le=100)


def run(settings: Settings, lesson: Lesson) -> None:
    """Run the study with these `settings`, and record it in `lesson`."""
    lesson.introduce(
        "A mixture against k-means",
        "Why fit a mixture, when k-means is simpler?",
        r"\text{k-means: } \| x - \mu_k \|^2",
        r"\text{mixture: } (x - \mu_k)^\top \Sigma_k^{-1} (x - \mu_k) + \log \frac{|\Sigma_k|}{\pi_k^2}",
        summary="Both assign a point to the nearest cluster. k-means uses the Euclidean distance, as if all clusters "
        "were spherical and of one size. A mixture uses the Mahalanobis distance, which is scaled by each cluster's "
        "covariance Σ. It is fitted by expectation–maximisation (EM), which alternates the two steps below.",
    )
    lesson.show_twins([e_step, m_step], twin.model)
    rng = lesson.rng
    x, true_labels, _ = data.generate_ellipses(lesson.seed, settings.size, settings.length, settings.width)

    # EM finds only a local maximum, so it starts from the best of the estimator's restarts.
    estimator = GaussianMixture(3, random_state=rng).fit(x)
    start = m_step(x, estimator.predict_proba(x))
    fit, _ = em(x, *start)[-1]
    responsibilities, _ = e_step(x, *fit)

    comparison = compare_mixture(estimator, x, alpha=ALPHA, seed=rng)
    partitions = {"EM": responsibilities.argmax(axis=1), "NUTS": comparison.membership.argmax(axis=1)}
    recovery_checks = [
        check_label_recovery(f"{name} against the true labels", true_labels, labels, 0.9)
        for name, labels in partitions.items()
    ]
    result = lesson.record(
        "", comparison.to_strict_result(*recovery_checks) if settings.are_defaults else comparison.result
    )

    k_means = KMeans(3, n_init=10, random_state=int(rng.integers(2**32)))
    partitions = {"k-means": k_means.fit_predict(x), **partitions}
    _plot_partitions(lesson, x, true_labels, partitions)
    rand_indices = [compute_rand_index(true_labels, labels) for labels in partitions.values()]
    lesson.table("Adjusted Rand index against the true labels", list(partitions), [rand_indices])
    if lesson.with_workflow:
        lesson.attach_workflow(run_mixture_workflow(comparison.problem, result, ["x₁", "x₂"], rng))


def _plot_partitions(lesson: Lesson, x: Array, true_labels: Indices, partitions: dict[str, Indices]) -> None:
    caption = (
        "The clusters that each method finds. The adjusted Rand index compares two partitions: it is 1 for the true "
        "one, and about 0 for a random one."
    )
    with lesson.figure("partitions", caption, 1, 3, sharey=True) as axes:
        for ax, (name, labels) in zip(axes, partitions.items(), strict=True):
            clusters.plot_groups(x, labels, ax=ax)
            ax.set(title=f"{name}: Rand index {compute_rand_index(true_labels, labels):.2f}", xlabel="x₁", ylabel="x₂")
            ax.label_outer()


if __name__ == "__main__":
    run_as_script()
