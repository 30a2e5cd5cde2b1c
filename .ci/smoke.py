"""Run `verify` on both samplers, and read its draws back from a netCDF file in the current directory."""

import json
import subprocess
import sys
from pathlib import Path

import pymc as pm
from scipy import stats

from bayestwin.comparisons import assert_agrees, verify

with pm.Model() as model:
    pm.Normal("y", pm.Normal("x"), 1, observed=1.0)
posterior = stats.norm(0.5, 0.5**0.5)

result = assert_agrees({"x": posterior}, model)
fallback_options = {"method": "draws", "resolution": 0.3, "maxdepth": 10}  # maxdepth selects the fallback sampler
assert_agrees({"x": posterior}, model, **fallback_options)
assert verify({"x": stats.norm(1, 1)}, model, **fallback_options).verdict == "disagree"

result.draws.to_netcdf("draws.nc")
Path("claim.json").write_text(json.dumps({"names": ["x"], "mean": [0.5], "covariance": [[0.5]]}))
subprocess.run([sys.executable, "-m", "bayestwin", "check", "claim.json", "draws.nc"], check=True)
