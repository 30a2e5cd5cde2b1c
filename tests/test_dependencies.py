"""pyproject.toml declares every package that the source imports, and installs on each supported Python."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dask"]]
SOURCE_DIRECTORIES = ("bayestwin", "analytic", "models", "comparisons")


def find_imported_packages(source):
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"bayestwin"}


def find_undeclared_packages(packages):
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    distributions = packages_distributions()
    return {name for name in packages if declared.isdisjoint(map(canonicalize_name, distributions.get(name, [name])))}


def list_required_names(python_version):
    environment = {"python_version": python_version}
    return {item.name for item in REQUIREMENTS if not item.marker or item.marker.evaluate(environment)}


def test_every_imported_package_is_declared():
    paths = [path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py")]
    packages = set().union(*(find_imported_packages(path.read_text()) for path in paths))
    assert {"numpy", "pymc", "sklearn"} <= packages
    assert find_undeclared_packages(packages) == set()


def test_an_undeclared_import_is_found():
    source = "import os, sklearn.base\ndef load():\n    from statsmodels.api import OLS"
    assert find_undeclared_packages(find_imported_packages(source)) == {"statsmodels"}


def test_packages_with_no_build_for_python_315_are_required_only_before_it():
    assert list_required_names("3.14") - list_required_names("3.15") == {"nutpie"}
    assert list_required_names("3.15") - list_required_names("3.14") == set()
