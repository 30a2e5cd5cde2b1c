"""The process settings of the test suite, and the fixture that runs the command line."""

import gc
import json
import os
from typing import NamedTuple

import pytest

os.environ["MPLBACKEND"] = "Agg"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests run in parallel, and idle threads would spin
gc.set_threshold(100_000)  # PyMC and JAX hold millions of objects, which each collection would visit


class CommandResult(NamedTuple):
    """A command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str

    @property
    def json(self):
        """The standard output, parsed as strict JSON. The command must have reached a verdict, or succeeded."""
        assert self.status in {0, 1, 3}, self.err
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def is_input_error(self, *fragments):
        """Assert exit status 2, no traceback, and a last line of standard error with all the `fragments`."""
        assert (self.status, self.out) == (2, ""), self
        assert all(fragment in self.err.splitlines()[-1] for fragment in fragments), self.err
        assert "Traceback" not in self.err, self.err
        return True


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Return a function that runs the command line in this process, in an empty working directory."""
    from bayestwin.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
