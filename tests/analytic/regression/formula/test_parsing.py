"""Parsing formulas: their expansion, their errors, and that no text is evaluated."""

import contextlib

import formulaic
import numpy as np
import pytest

from bayestwin.analytic.regression.formula.expressions import OPERATIONS, CallNode, evaluate, format_term
from bayestwin.analytic.regression.formula.formula import ALLOWED_SYNTAX, FormulaError
from bayestwin.analytic.regression.formula.parsing import parse, read_expression


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y~a*b+c", "y ~ a + b + a:b + c"),
        ("y ~ (a + b + c)^2 - b:a", "y ~ a + b + c + a:c + b:c"),
        ("y ~ -1 + a", "y ~ a - 1"),
        ("y ~ a + -1", "y ~ a - 1"),
        ("~ 0 + a", "a - 1"),
        ("y ~ 1", "y ~ 1"),
        ("y ~ . - b + a:c", "y ~ a + c + a:c"),
        ("y ~ . + spline(a) + log(b)", "y ~ b + c + spline(a) + log(b)"),
        ("I(y / 2) ~ I((a + b)^2) + I(-a**2) + I(a^-b)", "I(y / 2) ~ I((a + b)^2) + I(-a^2) + I(a^(-b))"),
        (
            "y ~ `a b` + 'c (%)' + log(\"d-1\") + Q('e f') + Sepal.Length",
            "y ~ `a b` + `c (%)` + log(`d-1`) + `e f` + Sepal.Length",
        ),
        ("y ~ log(lambda) + größe", "y ~ log(lambda) + größe"),
        ("y ~ C(a, 4.0) + C(b, Treatment('x')) + C(c, base=north)", 'y ~ C(a, "4") + C(b, "x") + C(c, "north")'),
        ("y ~ poly(a, degree=2, raw=TRUE) + fourier(b, 24 * 7, 2)", "y ~ poly(a, 2) + fourier(b, 168, 2)"),
        ("y ~ a + I(a^2) + I(a^3) + b + I(b^3)", "y ~ poly(a, 3) + b + I(b^3)"),
    ],
)
def test_a_formula_expands_to_its_canonical_text(text, expected):
    assert str(parse(text, expand_dot=lambda *_: ["a", "b", "c"])) == expected == str(parse(expected))


def generate_terms(rng, depth):
    if not depth:
        return rng.choice(list("abcde"))
    left, right = (generate_terms(rng, depth - 1) for _ in range(2))
    return rng.choice([f"({left} {operator} {right})" for operator in "++-*:"] + [f"({left} + f + g)^2"])


@pytest.mark.parametrize("seed", range(20))
def test_products_are_those_of_formulaics_own_algebra(seed):
    text = generate_terms(np.random.default_rng(seed), 3)
    formula = parse(text)
    products = {frozenset(formula.inputs[i].expression for i in product) for product in formula.products}
    assert products == {frozenset(map(str, term.factors)) for term in formulaic.Formula(f"0 + {text}")}


def generate_expression(rng, depth):
    if not depth:
        return ["x", "a `b\\", 0.5, 3.0][rng.integers(4)]
    operation = str(rng.choice(list(OPERATIONS)))
    return CallNode(operation, tuple(generate_expression(rng, depth - 1) for _ in range(OPERATIONS[operation].nin)))


def test_an_expression_round_trips_through_its_text():
    for rng in np.random.default_rng(0).spawn(200):
        expression = CallNode("+", ("x", generate_expression(rng, 3)))
        assert read_expression(format_term(expression)) == expression
    assert evaluate(read_expression("I(-x^2 + 2^3^2 / 4 / 2)"), {"x": 3.0}) == -9 + 512 / 8


@pytest.mark.parametrize(
    "term",
    [
        "open('{}', 'w')",
        "I(open('{}', 'w'))",
        "log(__import__('pathlib').Path('{}').touch())",
        "C(x, open('{}', 'w'))",
        "{{open('{}', 'w')}}",
        "x.to_csv('{}')",
        "I([open('{}', 'w') for _ in x])",
        "I((lambda: open('{}', 'w'))())",
        "np.log(x)",
        "x[0]",
        "I(x > 1)",
        "I(x // 2)",
        "a / b",
        "a %in% b",
        "(1 | g)",
    ],
)
def test_unsupported_syntax_raises_and_is_not_evaluated(term, tmp_path):
    for text in (f"y ~ a + {term}", f"{term} ~ a", f"y ~ a - {term}"):
        with pytest.raises(FormulaError) as error:
            parse(text.format(tmp_path / "touched"))
        assert ALLOWED_SYNTAX in str(error.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("y ~ a + * b", "character 9 .*missing before '\\*'"),
        ("y ~ a +", "at its end"),
        ("", "at its end"),
        ("y ~ floor area", "character 11 .*quotes"),
        ("y ~ (a + b", "character 5 .*never closed"),
        ("y ~ a + b)", "character 10 .*never opened"),
        ("y ~ a + log(b", "character 9 .*not closed"),
        ("y ~ `a` + `b", "character 11 .*not closed"),
        ("y ~ log(b +)", "character 5 .*missing"),
        ("y ~ a ~ b", "character 7 .*one ~"),
        ("y + z ~ a", "left side"),
        ("y ~ x^2", "I\\(x\\^2\\)"),
        ("y ~ 2 * x", "inside I"),
        ("y ~ b + (a - 1)", "inside I"),
        ("y ~ poly(x, 2.5)", "must be an integer; got 2.5"),
        ("y ~ fourier(x, -1)", "above 0"),
        ("y ~ log(x, 2)", "one argument"),
        ("y ~ log(spline(x))", "inside a call"),
        ("y ~ log(y)", "both sides"),
        ("y ~ " + " * ".join(f"x{i}" for i in range(40)), "more than 5,000"),
        ("y ~ " + ":".join("x" * 5000), "too deep"),
        ("y ~ I(" + "x + " * 500 + "x)", "at most 400"),
    ],
    ids=lambda value: value[:20],
)
def test_a_syntax_error_states_its_position(text, pattern):
    with pytest.raises(FormulaError, match=pattern):
        parse(text)


def test_the_longest_sum_needs_no_recursion():
    assert len(parse(" + ".join(f"x{i}" for i in range(2000))).products) == 2000


def test_any_text_is_a_formula_or_a_formula_error():
    fragments = [
        *"ab ~+-*:^().,=`'\"{}[]%|\\\n012",
        "log(",
        "I(",
        "C(",
        "poly(",
        "fourier(",
        "y ~ ",
        " + ",
        "**",
        "size=",
    ]
    parsed_count = 0
    for rng in np.random.default_rng(0).spawn(4000):
        text = "".join(rng.choice(fragments, rng.integers(1, 5))) + rng.choice(["a", "a)", "a, 2)", ""])
        with contextlib.suppress(FormulaError):
            formula = parse(text)
            assert parse(str(formula)) == formula, text
            parsed_count += 1
    assert parsed_count > 100
