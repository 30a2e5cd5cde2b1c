"""Effect plots: a regression's prediction against one column, with the other columns held at typical values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike, NDArray

from bayestwin.analytic import BasisRegression
from bayestwin.analytic.regression.formula.expressions import list_columns
from bayestwin.comparisons import style
from bayestwin.comparisons.parameters.layout import Array
from bayestwin.comparisons.reporting.figures.curves import plot_band, plot_points

_GRID_SIZE = 400  # points along a curve
_MAX_CURVES = 6  # in one panel, for the levels of a category that the column interacts with
_MAX_TICKS = 12
_MAX_UPRIGHT_LENGTH = 22  # characters in all tick labels, above which they are rotated
_BAR_WIDTH = 0.7  # as a fraction of the distance between levels
_SECONDS_PER_DAY = 86400
_BANDS = [("a new observation, 90%", True, 0.15), ("the curve, 90%", False, 0.4)]  # label, with noise, opacity

type Values = NDArray[Any]
"""A column's values, which are numbers or levels."""


@dataclass(frozen=True)
class Effects:
    """The effect plots of a fitted `model`, with the partial residuals of some of its rows."""

    model: BasisRegression
    frame: pd.DataFrame  # N fitted rows
    residuals: Array  # (N,), on the scale that was fitted
    date_columns: list[str]  # which hold days since 1970-01-01

    def plot(self, name: str, ax: Axes) -> Axes:
        """Plot on `ax` the curve of the column `name`, its bands and its partial residuals, in the user's units.

        If the column interacts with another, there is a curve for each of a few of the other's values.
        """
        is_numeric = name in self.model.formula_.numeric_columns
        levels = None if is_numeric else _list_levels(self.frame[name])
        group_column = self._find_interacting_column(name)
        if group_column is None:
            self._plot_main_effect(name, levels, ax)
        else:
            self._plot_interaction(name, group_column, levels, ax)
        if levels is None:
            style.limit_ticks(ax, name in self.date_columns)
        else:
            _set_level_ticks(levels, ax)
        return ax

    def _get_positions(self, name: str, values: ArrayLike, levels: Values | None) -> Values:
        """Return the x coordinates of `values` of the column `name`: indices into `levels`, dates or numbers."""
        if levels is not None:
            return np.asarray(pd.Index(levels).get_indexer(values))
        if name in self.date_columns:
            return np.asarray(np.asarray(values) * _SECONDS_PER_DAY).astype("datetime64[s]")
        return np.asarray(values)

    def _plot_main_effect(self, name: str, levels: Values | None, ax: Axes) -> None:
        values = _build_grid(self.frame[name]) if levels is None else levels
        positions = self._get_positions(name, values, levels)
        row_positions = self._get_positions(name, self.frame[name], levels)
        for label, with_noise, alpha in _BANDS:
            centre, low, high = self._predict_with_interval({name: values}, with_noise)
            if levels is None:
                plot_band(positions, np.array([low, high]), label, ax, alpha)
            else:
                ax.bar(positions, high - low, _BAR_WIDTH, low, color=style.EXACT, alpha=alpha, label=label)
        line_style: dict[str, Any] = {"color": style.EXACT, "label": "prediction", "zorder": 4}
        if levels is None:
            ax.plot(positions, centre, **line_style)
        else:
            ax.hlines(centre, positions - _BAR_WIDTH / 2, positions + _BAR_WIDTH / 2, **line_style)
            row_positions = row_positions + _compute_jitter(len(row_positions), _BAR_WIDTH)
        label = "data" if len(self.model.formula_.columns) == 1 else "partial residuals"
        plot_points(row_positions, self._compute_partial_residuals({name: self.frame[name]}), ax, label)

    def _plot_interaction(self, name: str, group_column: str, levels: Values | None, ax: Axes) -> None:
        """Plot a curve for each group of `group_column`, over the range of that group's rows.

        A numeric column has three groups, at the medians of its tertiles.
        """
        row_groups = self.frame[group_column].to_numpy()
        if group_column in self.model.formula_.numeric_columns:
            medians = np.quantile(row_groups, [1 / 6, 1 / 2, 5 / 6], method="nearest")
            row_groups = medians[np.abs(row_groups[:, None] - medians).argmin(axis=1)]
        partial_residuals = self._compute_partial_residuals({name: self.frame[name], group_column: row_groups})
        groups = _list_levels(pd.Series(row_groups))
        width = _BAR_WIDTH / len(groups)
        for index, group in enumerate(groups):
            in_group = row_groups == group
            row_values = self.frame[name][in_group]
            group_style = style.get_group_style(index)
            colour = group_style["color"]
            values = _build_grid(row_values) if levels is None else _list_levels(row_values)
            centre, low, high = self._predict_with_interval({name: values, group_column: np.repeat(group, len(values))})
            positions = self._get_positions(name, values, levels)
            row_positions = self._get_positions(name, row_values, levels)
            if levels is None:
                ax.fill_between(positions, low, high, color=colour, alpha=0.25, linewidth=0)
                ax.plot(positions, centre, color=colour, zorder=4)
            else:
                shift = width * (index + 0.5) - _BAR_WIDTH / 2
                positions = positions + shift
                row_positions = row_positions + shift + _compute_jitter(len(row_values), width)
                ax.bar(positions, high - low, width, low, color=colour, alpha=0.25)
                ax.hlines(centre, positions - width / 2, positions + width / 2, color=colour, zorder=4)
            label = style.format_label(f" {_format_level(group)}", 16)  # a legend skips a label that starts with _
            residuals = partial_residuals[in_group]
            ax.scatter(row_positions, residuals, s=10, alpha=0.6, linewidths=0, label=label, **group_style)
        title = style.format_label(group_column, 16)
        ax.legend(title=title, fontsize=8, title_fontsize=8, handletextpad=0, labelspacing=0.2)

    def _find_interacting_column(self, name: str) -> str | None:
        """Return a column that is multiplied by `name`: a category with few levels, or else a number, or None."""
        formula = self.model.formula_
        interactions = [
            [column for index in product for column in list_columns(formula.inputs[index].expression)]
            for product in formula.products
            if len(product) > 1
        ]
        partners = [column for columns in interactions if name in columns for column in columns if column != name]
        for column in partners:
            if column not in formula.numeric_columns and self.frame[column].nunique() <= _MAX_CURVES:
                return column
        for column in partners:
            if {name, column} <= set(formula.numeric_columns) and column not in self.date_columns:
                return column
        return None

    @cached_property
    def _typical_values(self) -> dict[str, Any]:
        """Each column's median, or its most frequent level."""
        formula = self.model.formula_
        frame = self.frame
        medians = frame[formula.numeric_columns].quantile(0.5, interpolation="lower")
        return {name: medians[name] if name in medians else frame[name].mode().iloc[0] for name in formula.columns}

    def _build_inputs(self, varied: Mapping[str, Values]) -> Array:
        """Return the inputs (G, D) of rows with the `varied` columns' values (G,), and typical values elsewhere."""
        row_count = len(next(iter(varied.values())))
        typical = {name: np.repeat(value, row_count) for name, value in self._typical_values.items()}
        frame = pd.DataFrame(typical | {name: np.asarray(values) for name, values in varied.items()})
        return self.model.encoder_.encoding.encode(frame) if self.model.encoder_ else frame.to_numpy()

    def _predict_with_interval(self, varied: Mapping[str, Values], with_noise: bool = False) -> Array:
        """Return the median and the ends of its 90% interval, (3, G). They are NaN where the formula is undefined."""
        x = self._build_inputs(varied)
        predictor = self.model.fit_.predictor
        is_defined = ~np.isnan(x).any(axis=1)
        curves = np.full((3, len(x)), np.nan)
        curves[0, is_defined] = predictor.predict_median(x[is_defined])
        curves[1:, is_defined] = predictor.predict_interval(x[is_defined], 0.9, with_noise).T
        return np.where(np.isfinite(curves), curves, np.nan)

    def _compute_partial_residuals(self, varied: Mapping[str, Values]) -> Array:
        """Return each row's residual plus the curve at its `varied` values, (N,), in the user's units."""
        x = self._build_inputs(varied)
        predictor = self.model.fit_.predictor
        curve = np.where(np.isnan(x).any(axis=1), np.nan, predictor.predict_mean(np.nan_to_num(x)))
        return predictor.response.invert(curve + self.residuals)


def _build_grid(values: pd.Series) -> Array:
    return np.linspace(values.min(), values.max(), _GRID_SIZE)


def _list_levels(column: pd.Series) -> Values:
    return np.asarray(column.drop_duplicates().sort_values())


def _compute_jitter(size: int, width: float) -> Array:
    """Return `size` deterministic offsets that look random, within the middle half of a bar of this `width`."""
    return np.asarray(width / 4 * np.sin(np.arange(size) ** 2.0))


def _set_level_ticks(levels: Values, ax: Axes) -> None:
    ticks = np.arange(0, len(levels), math.ceil(len(levels) / _MAX_TICKS))
    labels = [style.format_label(_format_level(levels[tick]), 12) for tick in ticks]
    if sum(map(len, labels)) > _MAX_UPRIGHT_LENGTH:
        ax.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(ticks, labels)
    ax.use_sticky_edges = False


def _format_level(level: object) -> str:
    return f"{level:g}" if isinstance(level, float) else str(level)
