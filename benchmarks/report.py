"""Turns samples, by job and contender, into Markdown tables and a chart."""

import statistics

from benchmarks.jobs import JOBS
from benchmarks.measure import MIB


def medians(by_contender):
    return {
        label: {name: statistics.median(each[name] for each in samples) for name in samples[0]}
        for label, samples in by_contender.items()
    }


def targets_table(results):
    lines = ["| Job | Measure | Result | Target | |", "|---|---|--:|--:|---|"]
    for name, samples in results.items():
        for number, target in enumerate(JOBS[name].targets):
            value = target.measure(medians(samples))
            floor = target.at_least > float("-inf")
            bound = f"≥ {target.at_least:.3g}" if floor else f"≤ {target.at_most:.3g}"
            verdict = "met" if target.at_least <= value <= target.at_most else "**missed**"
            title = "" if number else JOBS[name].title
            lines.append(f"| {title} | {target.claim} | {value:.2f} | {bound} | {verdict} |")
    return "\n".join(lines)


def times_table(results):
    lines = ["| Job | Contender | Median, s | Range, s | Peak, MiB |", "|---|---|--:|--:|--:|"]
    for name, by_contender in results.items():
        for number, (label, median) in enumerate(medians(by_contender).items()):
            times = [each["seconds"] for each in by_contender[label]]
            lines.append(
                f"| {'' if number else JOBS[name].title} | {label} | {median['seconds']:.3f} | "
                f"{min(times):.2f} to {max(times):.2f} | {median['peak'] / MIB:.0f} |"
            )
    return "\n".join(lines)


def draw_chart(results, path):
    from matplotlib.figure import Figure

    charted = {JOBS[name].title: medians(s) for name, s in results.items() if JOBS[name].charted}
    if not charted:
        return
    heights = [len(figures) + 1 for figures in charted.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(charted), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, figures) in zip(panels, charted.items(), strict=True):
        ours = [label.startswith(("hyperinit", "1 of")) for label in figures]
        seconds = [each["seconds"] for each in figures.values()]
        bars = axes.barh(list(figures), seconds, color=["#2166ac" if o else "#aaa" for o in ours])
        axes.bar_label(bars, fmt="%.2f s", padding=3)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set(xticks=[], xlim=(0, 1.12 * max(seconds)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})
