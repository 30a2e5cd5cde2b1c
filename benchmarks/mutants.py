"""Mutations to apply to the real source, one at a time, between a table's rows and the reported numbers.

Each `Mutant` is one mutation: the text that it replaces, its replacement, and the run of `benchmarks/mutations.py` that
tests it. A mutation in a renderer has the run `RENDERER_TESTS`, since verification audits the summary and not its
rendering.
"""

from typing import NamedTuple

RENDERER_TESTS = "renderer tests"


class Mutant(NamedTuple):
    name: str
    run: str
    old: str
    new: str


_POOLED_VOLUME = "totals.sum(axis=1) / n.sum(axis=1)"
_POOLED_SHAPE = "(squares / volumes).sum(axis=1, keepdims=True)"
BY_FILE = {
    # From the table to the estimators
    "bayestwin/io/columns.py": [
        Mutant("levels' names reversed", "cubic", ".astype(int), column.levels)", ".astype(int), column.levels[::-1])"),
    ],
    "bayestwin/io/dataset.py": [
        Mutant(
            "the fitted range starts at its mean",
            "line",
            "numbers.min()",
            "numbers.mean()",
        ),
        Mutant(
            "all rows counted as dropped", "cubic", "rows_dropped=row_count - used_count,", "rows_dropped=row_count,"
        ),
        Mutant(
            "a missing input taken for 0",
            "cubic",
            "all_rows.dropna(",
            "all_rows.fillna(0).dropna(",
        ),
        Mutant(
            "dropped rows missing from the row report",
            "cubic",
            "add_dropped_rows(dropped_rows, reason)",
            "add_dropped_rows(dropped_rows[1:], reason)",
        ),
        Mutant("rows with a missing cell dropped", "tied", 'how="any" if is_regression else "all"', 'how="any"'),
        Mutant("rows of weight under 1 dropped", "cubic", "frame[frame[weights] != 0]", "frame[frame[weights] >= 1]"),
    ],
    "analytic/validation/tables.py": [
        Mutant(
            "weights squared as they are read",
            "cubic",
            "    return to_floats(weights)\n",
            "    return to_floats(weights) ** 2\n",
        ),
        Mutant(
            "weights scaled to a mean of 1",
            "tied",
            "    return to_floats(weights)\n",
            "    return weights / weights.mean()\n",
        ),
    ],
    "analytic/numerics/blocks.py": [
        Mutant(
            "N counts rows, not weights",
            "cubic",
            "len(self.x) if self.weights is None else self.weights.sum()",
            "len(self.x)",
        ),
        Mutant(
            "each block loses its first row",
            "spline",
            "slice(start, start + block_rows)",
            "slice(start + (self.y is not None), start + block_rows)",
        ),
    ],
    "bayestwin/cli/app.py": [
        Mutant("--period not passed on", "waves", '"period": period', '"period": None'),
        Mutant("--covariance not passed on", "tied", '"covariance_type": covariance', '"covariance_type": "full"'),
    ],
    "bayestwin/commands/regress.py": [
        Mutant("--prior-sd taken for a variance", "waves", "np.squeeze(sds) ** 2", "np.squeeze(sds)"),
        Mutant("--noise-rows not halved", "bumps", "shape=rows / 2", "shape=rows"),
        Mutant(
            "a formula's constant lost",
            "formula",
            "str(table_formula.resolve_baselines(formula, data.columns))",
            "f'{formula} - 1'",
        ),
    ],
    "bayestwin/commands/cluster.py": [
        Mutant(
            "fit.json's columns reversed",
            "tied",
            "model.mixture_, data.columns,",
            "model.mixture_, data.columns[::-1],",
        ),
    ],
    # Regression
    "analytic/regression/least_squares.py": [
        Mutant("weights squared in the QR", "cubic", "np.sqrt(block.weights)[:, None]", "block.weights[:, None]"),
        Mutant(
            "weights left out of the refinement",
            "cubic",
            "else rows[:, -1] * block.weights) @ rows",
            "else rows[:, -1]) @ rows",
        ),
        Mutant("residual sd over N, not N − K", "line", "sqrt(squares / residual_dof)", "sqrt(squares / data.n_rows)"),
        Mutant(
            "standard errors left in the scaled basis",
            "cubic",
            "np.hypot.reduce(to_floats(to_raw) @ root,",
            "np.hypot.reduce(root,",
        ),
    ],
    "analytic/regression/basis.py": [
        Mutant(
            "indicators of the wrong levels",
            "cubic",
            "np.arange(part.skipped, self.counts[i], dtype",
            "np.arange(self.counts[i] - part.skipped, dtype",
        ),
        Mutant(
            "a product's columns in another order", "crossed", "(second[:, None] * first)", "(first[:, None] * second)"
        ),
        Mutant("a product's centring not undone", "formula", "if b != 0:", "if False:"),
        Mutant("sines named as cosines", "waves", "'sin' if k % 2 else 'cos'", "'cos' if k % 2 else 'sin'"),
        Mutant("binomial coefficient left out of raw units", "cubic", "math.comb(k, j) * a**j", "a**j"),
        Mutant(
            "centring's sign in the intercept",
            "line",
            "matrix[: self.intercept, self.intercept :] = b",
            "matrix[: self.intercept, self.intercept :] = -b",
        ),
        Mutant("bumps without their ½", "bumps", "np.exp(-0.5 * np.minimum(", "np.exp(-np.minimum("),
        Mutant(
            "the last spline dropped, not the first", "spline", "np.eye(count + 1)[:, 1:]", "np.eye(count + 1)[:, :-1]"
        ),
        Mutant("sines and cosines swapped", "waves", "(np.cos if k % 2 else np.sin)", "(np.sin if k % 2 else np.cos)"),
        Mutant("period doubled", "waves", "ends[0, i] + period", "ends[0, i] + 2 * period"),
        Mutant(
            "a level lost with no intercept",
            "levels",
            "{frozenset[int]()} if intercept else set()",
            "{frozenset[int]()}",
        ),
    ],
    "analytic/regression/estimator.py": [
        Mutant("one term too many", "cubic", "else self.terms - 1", "else self.terms"),
        Mutant("curves fitted as lines", "cubic", "term.is_curve and count <= 2", "term.is_curve and count > 2"),
        Mutant("sizes listed one too low", "sizes", "(max(sizes) + 1,", "(max(sizes),"),
    ],
    "analytic/regression/formula/expressions.py": [
        Mutant("logarithms to base 10", "formula", '"log": np.log,', '"log": np.log10,'),
        Mutant("predictions left as logarithms", "formula", "lambda z, _: np.exp(z)", "lambda z, _: z"),
    ],
    "analytic/regression/formula/encoding.py": [
        Mutant("the chosen baseline ignored", "formula", "return level != baseline,", "return True,"),
    ],
    "analytic/regression/predictor.py": [
        Mutant(
            "the fit's own error given as leave-one-out",
            "formula",
            "residuals / complement_leverages(leverages)",
            "residuals",
        ),
        Mutant(
            "R² without the weights",
            "cubic",
            "[weights, weights, weights * is_defined]",
            "[weights**0, weights**0, weights * is_defined]",
        ),
        Mutant("y's centre left out of predictions", "line", "return curve + self.y_centre", "return curve"),
        Mutant("noise left out of the predictive interval", "waves", "noise_variance + variance", "variance"),
        Mutant("leverage left out of the predictive", "line", "1 + variance if noise", "1 + 0 * variance if noise"),
    ],
    "analytic/regression/fit.py": [
        Mutant(
            "y's centre not given back to the intercept",
            "knots",
            "self.y_centre * (np.arange(self.basis.term_count) == 0)",
            "np.zeros(self.basis.term_count)",
        ),
        Mutant("a stated prior not moved by y's centre", "waves", "-from_raw @ self._shift", "0 * self._shift"),
    ],
    "analytic/regression/priors.py": [
        Mutant(
            "flat and reference priors swapped", "spline", '{"flat": 0, "reference": 1}', '{"flat": 1, "reference": 0}'
        ),
        Mutant(
            "a curve costs no degrees of freedom",
            "knots",
            "projection.rank - smoothing.effective_dof",
            "projection.rank",
        ),
        Mutant("slopes cost no degrees of freedom", "line", "dof = row_count - projection.rank", "dof = row_count"),
        Mutant("√g for g in Zellner's prior", "cubic", "math.log1p(g)", "math.log1p(g**0.5)"),
    ],
    "analytic/regression/smoothing.py": [
        Mutant(
            "a spline's slope is penalized, not its curvature", "knots", "spline(nodes, nu=2)", "spline(nodes, nu=1)"
        ),
        Mutant("λ for √λ in the default prior", "knots", "np.sqrt(strengths)[:, None]", "strengths[:, None]"),
        Mutant("λ raised where it should be lowered", "knots", "strengths / _UNDER", "strengths * _UNDER"),
    ],
    "analytic/regression/model_selection.py": [
        Mutant("the least evidence is chosen", "levels", "return max(candidates, key", "return min(candidates, key"),
        Mutant(
            "the last size tried is chosen",
            "sizes",
            "key=lambda sizes: candidates[sizes].log_evidence",
            "key=list(candidates).index",
        ),
    ],
    "analytic/regression/posterior.py": [
        Mutant("2π left out of the evidence", "waves", "(LOG_2PI / 2 + np.log(noise_sd))", "np.log(noise_sd)"),
        Mutant("(N − 1)/2 for N/2", "bumps", "prior.shape + data.n_rows / 2", "prior.shape + (data.n_rows - 1) / 2"),
    ],
    "analytic/known_noise.py": [
        Mutant("leave-one-out's sd not widened", "waves", "scale=noise_sd / np.sqrt(one_minus_h)", "scale=noise_sd"),
    ],
    "analytic/unknown_noise.py": [
        Mutant(
            "leave-one-out keeps the row's share of b",
            "line",
            "fitted.scale - residuals**2 / (2 * one_minus_h)",
            "fitted.scale",
        ),
        Mutant("leave-one-out keeps the row's share of a", "bumps", "fitted.shape - 0.5", "fitted.shape"),
    ],
    "analytic/numerics/distributions.py": [
        Mutant(
            "CᵀC for CCᵀ",
            "line",
            "return self.covariance_factor @ self.covariance_factor.T",
            "return self.covariance_factor.T @ self.covariance_factor",
        ),
        Mutant("b/a for b/(a − 1)", "line", "self.scale / (self.shape - 1)", "self.scale / self.shape"),
        Mutant(
            "intervals with a, not 2a, degrees of freedom",
            "line",
            "interval(probability, 2 * self.shape,",
            "interval(probability, self.shape,",
        ),
        Mutant(
            "σ²'s interval given for σ's",
            "line",
            "np.sqrt(scipy.stats.invgamma.interval(",
            "np.abs(scipy.stats.invgamma.interval(",
        ),
        Mutant(
            "V's determinant, not its root, in the evidence",
            "bumps",
            "float(self.weights.log_normalizer +",
            "float(2 * self.weights.log_normalizer +",
        ),
    ],
    "comparisons/estimators/regression/summary.py": [
        Mutant(
            "80% intervals in the summary",
            "line",
            "posterior.interval(_INTERVAL_PROBABILITY)",
            "posterior.interval(0.8)",
        ),
        Mutant("95% intervals in the summary", "line", "_INTERVAL_PROBABILITY = 0.9", "_INTERVAL_PROBABILITY = 0.95"),
        Mutant(
            "variances in the table's sd column",
            "line",
            "np.sqrt(np.diag(posterior.covariance))",
            "np.diag(posterior.covariance)",
        ),
        Mutant("leave-one-out averaged without weights", "cubic", ", weights=sample_weights))", "))"),
        Mutant(
            "a 50% interval printed for the noise",
            "line",
            "noise_interval(_INTERVAL_PROBABILITY)",
            "noise_interval(0.5)",
        ),
    ],
    "comparisons/reporting/regression_report.py": [
        Mutant(
            "a 90% interval called 95%",
            RENDERER_TESTS,
            "with {summary.probability:.0%} probability",
            "with 95% probability",
        ),
        Mutant(
            "the evidence lost from the JSON",
            RENDERER_TESTS,
            '"log_evidence": summary.log_evidence,',
            '"log_evidence": None,',
        ),
    ],
    "bayestwin/io/fit_file.py": [
        Mutant(
            "the root transposed in fit.json",
            "line",
            "weights.covariance_factor.tolist()",
            "weights.covariance_factor.T.tolist()",
        ),
        Mutant(
            "covariances read as their roots",
            "choice",
            'factor_user_matrix(to_floats(self.covariances), "covariances")',
            "np.tril(self.covariances)",
        ),
    ],
    "bayestwin/io/predictions.py": [
        Mutant(
            "assignments shifted past an empty row",
            "tied",
            "= posterior.argmax(axis=1)",
            "= np.resize(posterior[~is_empty].argmax(axis=1), len(x))",
        ),
        Mutant("the last cluster's probability as the outlier score", "wild", "posterior[:, -1]", "posterior[:, -2]"),
        Mutant(
            "known rows are assigned like the rest",
            "known",
            "labels = known.encode(table) if known else None",
            "labels = None",
        ),
        Mutant("probabilities numbered from 1", "tied", "range(len(fit.weights))", "range(1, len(fit.weights) + 1)"),
        Mutant("predict ignores --probability", "line", "x[is_complete], probability)", "x[is_complete], 0.9)"),
        Mutant(
            "lower and upper swapped", "line", '["prediction", "lower", "upper"]', '["prediction", "upper", "lower"]'
        ),
        Mutant("uncertainty is the certainty", "choice", "1 - posterior.max(axis=1)", "posterior.max(axis=1)"),
    ],
    # Mixtures
    "analytic/clustering/covariance.py": [
        Mutant("covariances over Nₖ − 1", "wild", "totals / n,", "totals / np.maximum(n - 1, 0.1),"),
        Mutant("tied scatters averaged, not pooled", "tied", "(totals.sum(axis=1) /", "(totals.mean(axis=1) /"),
        Mutant("EII: volumes averaged, not pooled", "EII", _POOLED_VOLUME, "(totals / n).mean(axis=1)"),
        Mutant(
            "EEI: shapes pooled by a geometric mean", "EEI", _POOLED_SHAPE, "np.exp(np.log(squares).mean(1))[:, None]"
        ),
        Mutant("VEI: shapes pooled without their volumes", "VEI", "(squares / volumes)", "squares"),
        Mutant(
            "EVI: shapes of unit trace, not determinant",
            "EVI",
            "log_shapes.mean(axis=-1, keepdims=True)",
            "np.log(np.exp(log_shapes).sum(axis=-1, keepdims=True))",
        ),
        Mutant("VEE: scatters pooled without their volumes", "VEE", " / volumes[mask, ..., None]", ""),
        Mutant("EVE: the common axes never turn", "EVE", "-1) / 2\n", "-1) * 0\n"),
        Mutant(
            "VVE: the pooled scatter's axes for the common ones", "VVE", "    if previous is None:\n", "    if True:\n"
        ),
        Mutant(
            "EEV: axes paired in the wrong order",
            "EEV",
            "eigenvectors = compute_principal_axes(scatter[mask])",
            "v = compute_principal_axes(scatter[mask]); "
            "eigenvectors = np.concatenate([v[:, :1, :, ::-1], v[:, 1:]], axis=1)",
        ),
        Mutant("VEV: a volume from sds, not variances", "VEV", "2 * log_det(previous)", "log_det(previous)"),
        Mutant(
            "EVV: volumes pooled by a geometric mean", "EVV", _POOLED_VOLUME, "np.exp(np.log(totals / n).mean(axis=1))"
        ),
        Mutant(
            "K weights counted in the BIC",
            "choice",
            "return n_components - 1 + n_components * column_count",
            "return n_components + n_components * column_count",
        ),
        Mutant("the noise component is free in the BIC", "wild", " + noise_parameters", ""),
    ],
    "analytic/numerics/kernel.py": [
        Mutant("missing cells' width left out", "tied", "        log_width += math.log(inverse_factor[i, i])\n", ""),
        Mutant("row weights squared in the E step", "tied", "= weights[t] / total[t]", "= weights[t] ** 2 / total[t]"),
        Mutant(
            "missing cells' variance left out",
            "tied",
            "+= weight * inverse_factor[a, i]",
            "+= 0 * inverse_factor[a, i]",
        ),
        Mutant("the first class's labels are ignored", "known", "labels[t] >= 0", "labels[t] > 0"),
    ],
    "analytic/clustering/expectation.py": [
        Mutant(
            "2π left out of the likelihood",
            "choice",
            "log_det(factors) + column_count * LOG_2PI / 2",
            "log_det(factors)",
        ),
        Mutant(
            "the box's mean width for its volume",
            "wild",
            "-= log_widths.sum()",
            "-= np.log(np.exp(log_widths).sum() / column_count + 1e-9)",
        ),
    ],
    "analytic/clustering/em.py": [
        Mutant("weights held equal", "tied", "counts = moments.n if", "counts = np.ones_like(moments.n) if"),
    ],
    "analytic/clustering/estimator.py": [
        Mutant("a variance floor of 1%", "choice", "_VARIANCE_FLOOR = 1e-20", "_VARIANCE_FLOOR = 1e-2"),
        Mutant(
            "means sorted without their weights",
            "choice",
            "mixture=run.mixture[order],",
            "mixture=replace(run.mixture[order], weights=run.mixture.weights[order[::-1]]),",
        ),
    ],
    "analytic/clustering/gradient.py": [
        Mutant(
            "the variances' information doubled",
            "choice",
            "variances.shape[1], None]) / 2,",
            "variances.shape[1], None]),",
        ),
    ],
    "analytic/clustering/intervals.py": [
        Mutant("80% intervals for the clusters", "choice", "(1 + probability * np.array", "(1 + 0.8 * np.array"),
    ],
    "analytic/clustering/assignment.py": [
        Mutant(
            "the farthest cluster's distance for the nearest's",
            "choice",
            "np.fmin.reduce(differences, axis=0, initial=np.inf)",
            "differences.max(axis=0)",
        ),
        Mutant("far rows flagged at a tail of 10%", "tied", "PROBABILITY = 1e-9", "PROBABILITY = 0.1"),
    ],
    "analytic/clustering/model_selection.py": [
        Mutant("AIC's penalty in the BIC", "choice", "* np.log(problem.summary.total_weight))", "* 2)"),
        Mutant("ICL without its 2", "choice", "bic - 2 * float(", "bic - float("),
        Mutant(
            "the highest BIC is chosen",
            "choice",
            "round(row.score(criterion) - best_score,",
            "round(best_score - row.score(criterion),",
        ),
    ],
    "comparisons/partitions.py": [
        Mutant(
            "the Rand index not adjusted for chance",
            "choice",
            "row_pairs * column_pairs / max(_count_pairs(table.sum()), 1)",
            "0",
        ),
    ],
    "comparisons/estimators/mixtures/summary.py": [
        Mutant(
            "variances printed as sds",
            "tied",
            "np.sqrt(np.diagonal(covariances, axis1=1, axis2=2))",
            "np.diagonal(covariances, axis1=1, axis2=2)",
        ),
        Mutant("labels reversed in the summary", "choice", "counts.index.tolist()", "counts.index.tolist()[::-1]"),
    ],
    "comparisons/reporting/mixture_report.py": [
        Mutant(
            "the BIC table's rows numbered one too low",
            RENDERER_TESTS,
            "            model.components,",
            "            model.components - 1,",
        ),
        Mutant(
            "means under the wrong column's name",
            RENDERER_TESTS,
            "zip(summary.column_labels,",
            "zip(summary.column_labels[::-1],",
        ),
        Mutant(
            "the clusters' means reversed in the JSON",
            RENDERER_TESTS,
            '"means": summary.means,',
            '"means": summary.means[::-1],',
        ),
        Mutant("ICL printed as BIC", RENDERER_TESTS, "BIC {summary.bic:.2f}", "BIC {summary.icl:.2f}"),
    ],
}
MUTANTS = {mutant.name: (path, mutant) for path, mutants in BY_FILE.items() for mutant in mutants}
