"""Write the example tables beside this script. All are simulated, except iris."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris

directory = Path(__file__).parent
rng = np.random.default_rng(2027)

area = rng.gamma(9, 11, 120).round()
age = rng.integers(0, 80, 120)
district = rng.choice(["centre", "harbour", "suburb"], 120)
price = 40 + 2.9 * area - 0.6 * age + pd.Series(district).map({"centre": 55, "harbour": 30, "suburb": 0})
houses = pd.DataFrame(
    {"price": (price + rng.normal(0, 24, 120)).round(1), "area": area.astype(int), "age": age, "district": district}
)
houses.to_csv(directory / "houses.csv", index=False)

days = np.sort(rng.choice(3 * 365, 150, replace=False))
temperature = 10.5 - 8 * np.cos(2 * np.pi * (days - 18) / 365.25) + rng.normal(0, 2, len(days))
dates = pd.Timestamp("2022-01-01") + pd.to_timedelta(days, "D")
pd.DataFrame({"date": dates, "temperature": temperature.round(1)}).to_csv(directory / "weather.csv", index=False)

iris = load_iris()
flowers = pd.DataFrame(iris.data, columns=["sepal_length", "sepal_width", "petal_length", "petal_width"])
flowers.assign(species=iris.target_names[iris.target]).to_csv(directory / "iris.csv", index=False)

claim = {"names": ["alpha", "beta"], "mean": [1.0, -2.0], "covariance": [[0.25, 0.3], [0.3, 1.0]]}
(directory / "claim.json").write_text(json.dumps(claim) + "\n")
index = pd.MultiIndex.from_product([range(4), range(400)], names=["chain", "draw"])
draws = rng.multivariate_normal(claim["mean"], claim["covariance"], len(index)).round(4)
pd.DataFrame(draws, index, claim["names"]).to_csv(directory / "draws.csv")
