"""Saves findings and a chart about the economy in the folder that the first argument names."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
economy = pd.read_csv("/data/made_up_economy.csv", comment="#", index_col="quarter")

figure, (rates, gold) = plt.subplots(2, sharex=True, figsize=(8, 6), height_ratios=[2, 1], layout="constrained")
labels = {"growth": "Growth", "inflation": "Inflation", "policy_rate": "Policy rate"}
economy[list(labels)].rename(columns=labels).plot(ax=rates, ylabel="Per cent", title="The economy (made-up data)")
rates.axhline(0, color="grey", linewidth=0.5)
economy.gold.plot(ax=gold, color="goldenrod", xlabel="", ylabel="Price of a gram of gold")
figure.savefig(folder / "economy.png")

first, last = economy.iloc[0], economy.iloc[-1]
(folder / "findings.md").write_text(f"""\
- Inflation peaked at {economy.inflation.max()}% in {economy.inflation.idxmax()}, and ended at {last.inflation}%.
- Growth was lowest in {economy.growth.idxmin()}, at {economy.growth.min()}%, and ended at {last.growth}%.
- The real interest rate in {last.name} was {last.policy_rate - last.inflation:.2f}%.
- The price of gold changed by {last.gold / first.gold - 1:+.0%} from {first.name} to {last.name}.

![Growth, inflation, the policy rate and the price of gold, by quarter](economy.png)
""")
print(f"Saved findings.md and economy.png in {folder}")
