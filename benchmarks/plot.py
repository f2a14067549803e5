"""Draw the --json output of the scheduling and packing benchmarks: python -m benchmarks.plot"""

import argparse
import json

from matplotlib import figure

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#999999")
NAMES = {"ours": "nvlink-sched", "tuned": "stock, tuned Placement", "stock": "stock"}


def bars(axes, labels, series, notes=None):
    width = 0.8 / len(series)
    for number, (name, values) in enumerate(series.items()):
        places = [at + (number - (len(series) - 1) / 2) * width for at in range(len(labels))]
        drawn = axes.bar(places, values, width, label=name, color=COLOURS[number])
        if notes:
            axes.bar_label(drawn, notes[name], rotation=90, padding=3, fontsize=8)
    axes.set_xticks(range(len(labels)), labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.4)


def scheduling(axes, rows, hosts):
    found = {
        (row["variant"], row["gpus"]): row
        for row in rows
        if (row["fleet"], row["hosts"]) == ("empty", hosts)
    }
    sizes = sorted({gpus for _, gpus in found if gpus})
    picked = {name: [found[variant, n] for n in sizes] for variant, name in NAMES.items()}
    times = {name: [row.get("median_s", 0) for row in each] for name, each in picked.items()}
    notes = {
        name: [row["result"].replace("valid", "").replace(" on fewer hosts", "") for row in each]
        for name, each in picked.items()
    }
    bars(axes, [f"x{size}" for size in sizes], times, notes)
    axes.axhline(found["stock", 0]["median_s"], color="black", linestyle=":", label="no GPUs")
    axes.set(title=f"{hosts:,} empty hosts", ylabel="CPU seconds to schedule")
    axes.legend(frameon=False, fontsize=8, loc="upper left")


def packing(axes, rows):
    rows = [row for row in rows if row["mix"] == "even"]
    policies = [key for key in rows[0] if key not in ("mix", "load")]
    shares = {NAMES.get(policy, policy): [row[policy] for row in rows] for policy in policies}
    bars(axes, [f"{row['load']:.0%} load" for row in rows], shares)
    axes.set(title="Packing, even mix", ylabel="% of x4 and x8 refused with GPUs free")
    axes.legend(frameon=False, fontsize=8, loc="upper left", ncols=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheduling", type=argparse.FileType())
    parser.add_argument("packing", type=argparse.FileType())
    parser.add_argument("picture")
    options = parser.parse_args()
    rows = json.load(options.scheduling)
    page = figure.Figure(figsize=(12, 3.8), layout="constrained")
    *timings, last = page.subplots(1, 3)
    for axes, hosts in zip(timings, sorted({row["hosts"] for row in rows})[-2:]):
        scheduling(axes, rows, hosts)
    packing(last, json.load(options.packing))
    page.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
