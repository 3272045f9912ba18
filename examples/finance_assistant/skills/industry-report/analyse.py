"""Saves findings and two charts about the industries in the folder that the first argument names."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
table = pd.read_csv("/data/made_up_industries.csv", comment="#").pivot(index="year", columns="industry")
revenue, first, last = table.revenue, table.index[0], table.index[-1]
growth = (revenue.loc[last] / revenue.loc[first]) ** (1 / (last - first)) - 1
margin = table.profit.loc[last] / revenue.loc[last]

figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
revenue.plot(ax=axes, marker="o", xticks=revenue.index, xlabel="", ylabel="Millions", title="Revenue (made-up data)")
figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
axes.get_legend().remove()
figure.savefig(folder / "revenue.png")

figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
(margin * 100).sort_values().plot.barh(ax=axes, title=f"Profit margin in {last} (made-up data)")
axes.set(xlabel="Per cent of revenue", ylabel="")
figure.savefig(folder / "margins.png")

rows = "\n".join(f"| {name} | {revenue[name][last]} | {growth[name]:.1%} | {margin[name]:.1%} |" for name in revenue)
(folder / "findings.md").write_text(f"""\
{growth.idxmax()} grew fastest from {first} to {last}, by {growth.max():.1%} a year.

![Revenue of each industry, by year](revenue.png)

{margin.idxmax()} had the highest profit margin in {last}, at {margin.max():.1%}.

![Profit margin of each industry](margins.png)

| Industry | Revenue in {last}, in millions | Yearly growth | Margin |
|---|--:|--:|--:|
{rows}
""")
print(f"Saved findings.md, revenue.png and margins.png in {folder}")
