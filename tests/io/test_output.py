"""`Output` replaces and removes only its own unedited files for the same inputs."""

import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from bayestwin.io.errors import InputError
from bayestwin.io.output import MANIFEST_NAME, Output, hash_file


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME]
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def test_an_interruption_leaves_earlier_results_intact(tmp_path):
    def write_and_interrupt(path):
        path.write_text("half")
        raise KeyboardInterrupt

    Output(tmp_path).write({"a": "old", "b": "old"})
    with pytest.raises(KeyboardInterrupt):
        Output(tmp_path).write({"a": "new", "b": write_and_interrupt})
    assert read_files(tmp_path) == {"a": "old", "b": "old"}


@pytest.mark.parametrize("completed_moves", range(5))
def test_a_rerun_succeeds_after_an_interruption_between_moves(tmp_path, monkeypatch, completed_moves):
    move = shutil.move
    targets = []

    def move_until_interrupted(source, target):
        if len(targets) == completed_moves:
            raise KeyboardInterrupt
        targets.append(move(source, target))

    Output(tmp_path).write({"a": "first", "b": "first", "stale": "first"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_until_interrupted)
        Output(tmp_path).write({"a": "second", "b": "second", "extra": "second"})
    Output(tmp_path).write({"a": "third", "b": "third"})
    assert read_files(tmp_path) == {"a": "third", "b": "third"}


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    Output(tmp_path).write({"a": "old"})
    (tmp_path / "a").chmod(mode)
    Output(tmp_path).write({"a": "new"})
    assert read_files(tmp_path) == {"a": "new"}
    assert stat.S_IMODE((tmp_path / "a").stat().st_mode) == mode


@pytest.mark.parametrize("target", ["kept", "missing"])
def test_a_symbolic_link_is_neither_replaced_nor_removed(tmp_path, target):
    directory = tmp_path / "out"
    Output(directory).write({"a": "old"})
    (directory / "a").rename(tmp_path / "kept")
    (directory / "a").symlink_to(tmp_path / target)
    with pytest.raises(InputError, match="symbolic link"):
        Output(directory).require_writable(["a"])
    Output(directory).write({"b": "new"})
    assert (directory / "a").is_symlink()
    assert (tmp_path / "kept").read_text() == "old"


def test_a_linked_directory_and_a_linked_input_are_resolved(tmp_path):
    (tmp_path / "data.csv").touch()
    (tmp_path / "other.csv").touch()
    Output(tmp_path / "deep/out", [tmp_path / "data.csv"]).write({"a": "old"})
    (tmp_path / "link").symlink_to("deep/out")
    latest = tmp_path / "latest.csv"
    latest.symlink_to("data.csv")
    Output(tmp_path / "link", [latest]).write({"a": "new"})
    latest.unlink()
    latest.symlink_to("other.csv")
    with pytest.raises(InputError, match="another input"):
        Output(tmp_path / "link", [latest]).write({"a": "other"})
    assert read_files(tmp_path / "deep/out") == {"a": "new"}


def test_a_moved_project_keeps_its_results(tmp_path):
    Output(tmp_path / "old/out", [tmp_path / "old/data.csv"]).write({"a": "old"})
    (tmp_path / "old").rename(tmp_path / "new")
    Output(tmp_path / "new/out", [tmp_path / "new/data.csv"]).write({"a": "new"})
    assert read_files(tmp_path / "new/out") == {"a": "new"}


def test_a_file_that_appears_during_the_run_is_kept(tmp_path):
    output = Output(tmp_path)
    output.require_writable(["a", "b"])
    (tmp_path / "b").write_text("user")
    with pytest.raises(InputError, match="no record"):
        output.write({"a": "new", "b": "new"})
    assert read_files(tmp_path) == {"b": "user"}


def test_a_file_with_a_subdirectorys_name_is_rejected_early(tmp_path):
    (tmp_path / "figures").touch()
    with pytest.raises(InputError, match="figures: not a directory"):
        Output(tmp_path).require_writable(["figures/*.png"])


def test_a_manifest_cannot_name_a_file_outside_its_directory(tmp_path):
    directory = tmp_path / "out"
    Output(directory).write({"a": "old"})
    (tmp_path / "data.csv").write_text("user")
    manifest = json.loads((directory / MANIFEST_NAME).read_text())
    manifest["files"]["../data.csv"] = {"inputs": [], "digests": [hash_file(tmp_path / "data.csv")]}
    (directory / MANIFEST_NAME).write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="not a valid manifest"):
        Output(directory).write({"a": "new"})
    assert (tmp_path / "data.csv").exists()


@pytest.mark.parametrize("seed", range(5))
def test_random_runs_and_edits_match_a_model_of_ownership(tmp_path, seed):
    """Each file's content starts with its owner: one of two inputs, or the user."""
    rng = np.random.default_rng(seed)
    names = ["a.csv", "b.csv", "figures/c.png", "figures/d.png", "e.nc"]
    expected = {}
    for step in range(100):
        owner = str(rng.choice(["first", "second", "user", "deleted", "deleted"]))
        files = {str(name): f"{owner} {step}" for name in rng.choice(names, rng.integers(1, 3))}
        foreign = {name: text for name, text in expected.items() if not text.startswith(owner)}
        if owner == "deleted":
            for name in files.keys() & expected.keys():
                (tmp_path / name).unlink()
                del expected[name]
        elif owner == "user":
            (tmp_path / "figures").mkdir(exist_ok=True)
            for name, text in files.items():
                (tmp_path / name).write_text(text)
            expected |= files
        elif files.keys() & foreign.keys():
            with pytest.raises(InputError, match="--out"):
                Output(tmp_path, [Path(owner)]).write(files)
        else:
            Output(tmp_path, [Path(owner)]).write(files)
            expected = foreign | files
        assert read_files(tmp_path) == expected
