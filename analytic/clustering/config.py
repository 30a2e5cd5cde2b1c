"""The tuning parameters of `GaussianMixture`'s search. They trade time against the risk of missing the best fit."""

from dataclasses import dataclass
from typing import Literal

type StartMethod = Literal["agglomeration", "projection", "random_means"]


@dataclass(frozen=True)
class SearchConfig:
    """The search's settings, grouped by heuristic. Each heading says how to disable it, and what is lost without it.

    `benchmarks/ablation.py` measures those losses, on tables that need the heuristic. "Work" counts E-step densities.

    "Per row" marks a log-likelihood that is multiplied by the total row weight. An "effort" is a fraction of the
    starts that a full search uses. To try other values, set `search_config` on an estimator or on a subclass.
    """

    # Search on a subsample. Off: subsample_rows above the table's length.
    # Without it, 100,000 rows take 6 times the CPU time.
    subsample_rows: int = 2000  # enough to tell good starts from bad ones
    subsample_rows_per_dimension: int = 5  # and at least this many times the D + 1 rows that each component needs
    assumed_components: int = 10  # in that rule, when K is still to be chosen

    # Start methods that alternate with k-means, as no single one finds every best fit. Off: remove one.
    # Without agglomeration, 12 clusters take 1.9 times the work. Without projection, clusters that differ in one
    # narrow direction lose over 50 in BIC. Without random means, 4 clusters of the galaxies lose 3.6.
    start_methods: tuple[StartMethod, ...] = ("agglomeration", "projection", "random_means")

    # Half the starts ignore far rows, which may be outliers. Off: False, and then all starts use all rows.
    # Without it, three gross outliers in 30 columns make every start collapse.
    omit_far_rows: bool = True

    # Many starts. Off: min_starts = max_starts = 1.
    # With one start, 4 clusters of the galaxies lose 9.4 in BIC.
    min_starts: int = 3  # one each from the first three methods
    max_starts: int = 240  # enough to find a mode that one start in fifty reaches
    start_budget: float = 4e6  # for one step of all starts, in `estimate_row_cost`'s units: a few milliseconds
    m_step_rows: int = 150  # a component's M step costs about as much as an E step on this many rows

    # On a wide table, drop poor starts before any EM step, and make no moves. Off: prescreen_below_starts = 0.
    # Without it, 100 columns take 1.6 times the work.
    prescreen_below_starts: int = 12  # a budget for fewer starts means that each step is expensive
    prescreen_margin: float = 0.2  # per row; in many columns, EM seldom moves further from its start

    # Short runs from all starts, then long runs from the best (Biernacki et al., 2003). Off: finalist_fraction = 1.
    # Without them, 3 clusters of the wines take 1.4 times the work.
    short_run_steps: int = 15  # enough to identify the poor starts
    long_run_steps: int = 150  # enough to rank the finalists
    ranking_tol: float = 1e-5  # per row; fits that are closer count as one mode
    finalist_fraction: float = 0.25  # of the starts; it is large because the best fit often starts slowly
    min_finalists: int = 3  # this many also go on to the larger subsample and to the restarts

    # Stop a run that is far behind the best converged one. Off: min_pruning_margin = inf.
    # Without it, choosing a model for 20,000 rows takes 1.2 times the work.
    min_pruning_margin: float = 15  # in total log-likelihood; a smaller margin is often overturned
    pruning_margin_per_row: float = 0.02  # on a subsample, where the difference is noisy
    catch_up_cycles: int = 100  # a run continues if it would catch up in so many cycles at its present gain

    # SQUAREM extrapolation (Varadhan and Roland, 2008). Off: step_growth = 1.
    # Without it, overlapping clusters under a prior take 2.2 times the work.
    step_growth: float = 4  # of the maximum step length after a success, as in the published algorithm

    # Split-and-merge moves (Ueda et al., 2000). Off: moves_per_start = 0.
    # Without them, 3 clusters of the wines lose 11 to 43 in BIC, from 3 seeds of 6.
    moves_per_start: float = 0.3  # in each round, so that moves cost less than the starts did
    max_move_rounds: int = 4  # bounds the cost where every round gains a little
    min_move_gain: float = 2e-4  # per row; a smaller gain may be only a run's incomplete convergence

    # Every third split nests a narrow component in its parent, which a symmetric split misses. Off: False.
    # Without it, of 6 fits of K = 2 to one Gaussian, 3 lose 4 to 14 in BIC and one finds no maximum.
    nested_splits: bool = True

    # Restarts under a weak prior. Off: max_restarts = 0.
    # Without them, some fits with one component too many end at a lower mode: 1 of 6, by 1.2 in BIC.
    max_restarts: int = 3  # each costs as much as the first search
    min_hit_fraction: float = 0.1  # if fewer starts approach the best fit in their short runs, a better one may exist
    hit_tol: float = 1e-3  # per row: what a short run may still lack
    restart_tol: float = 1e-7  # per row; a run from a posterior mode often begins on a plateau

    # L-BFGS finishes a final run that converges slowly. Off: lbfgs_max_entries = 0.
    # Without it, fits of K = 3 to one Gaussian take 17 times the work.
    lbfgs_max_entries: int = 2000  # of the covariances; the coordinate transform stores the square of this
    em_steps_before_lbfgs: int = 30  # a run that needs more is on a flat ridge
    lbfgs_steps: int = 300  # after these, the coordinates are recomputed at the current fit

    # If the final run collapses, try the next best mode. Off: max_final_runs = 1.
    # Without it, a fit of K = 4 to 8,000 rows of one Gaussian finds no maximum.
    max_final_runs: int = 4  # if this many collapse, the model has no valid maximum

    # In screening, a few types try the starts, and every type begins from their best. Off: scout_types = ().
    # Without them, choosing a model for iris and the banknotes takes 1.2 times the CPU time, though 0.9 of the work.
    scout_types: tuple[str, ...] = ("VVV", "EEE", "VVI")  # they differ the most, and their M steps are the cheapest
    screening_effort: float = 0.4  # shared by all the types of one K
    max_screening_starts: int = 45  # 15 for each scout
    overall_seed_count: int = 2  # of the best partitions overall, which each type tries beside each scout's best

    # Skip models that BIC cannot judge. Off: 0 for either.
    # On small tables of noise, a spurious fit wins in 2 of 5 without the first, and in 3 of 6 without the second.
    min_rows_per_component: int = 5  # with fewer, BIC mistakes random gaps for clusters
    min_rows_per_dimension: int = 2  # of a component's D + 1; with fewer, BIC favours nearly singular components

    # Stop raising K for a type whose criterion has stalled. Off: max_stalled_counts = 20.
    # Without it, choosing a model for iris and the banknotes takes 1.9 times the work.
    max_stalled_counts: int = 3  # consecutive values of K; the criterion is not monotonic, so one is too few

    # Stop raising K for a type that cannot catch up with the best. Off: min_abandon_margin = inf.
    # Without it, the same choices take 1.3 times the work.
    min_abandon_margin: float = 100  # in BIC, which is more than a screening fit usually lacks

    # Search the leader's close alternatives at reduced effort before choosing. Off: max_alternatives = 0.
    # Without it, the model chosen for 20,000 rows is worse by 66 in BIC.
    max_alternatives: int = 3  # bounds the cost where many types tie, as on uncorrelated columns
    alternative_effort: float = 0.3  # so that all of them cost about one full search
    alternative_margin: float = 25  # in BIC: what a search may gain over a screening fit
    subsample_overfit_factor: float = 3  # fitting p parameters to n of N rows costs about pN/n in BIC, within this
    early_stop_loss: float = 1e-3  # per row, in BIC: the most that a short run on a subsample leaves
    alternative_steps: int = 6  # two SQUAREM cycles on all rows, from a fit that has converged on a subsample
