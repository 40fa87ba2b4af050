"""Judge each selector's subset of MATH train against pass rates that it did not see in full.

    python benchmarks/subset_quality.py [--first-draw N] [-p KEY=VALUE]...

Each selector gets 8 outcomes a problem, drawn from a recorded pass rate. Its picks are scored with the recorded rate
itself, and with word TF-IDF, which no selector uses. Writes figures/subset_quality.{csv,pdf,png}.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd
import seaborn as sns
from sklearn.feature_extraction.text import TfidfVectorizer

import irds
from irds.rollouts import live_chance
from irds.runs.cli import parse_overrides
from irds.runs.style import METHOD_COLOURS, panels, save_figure

RECORDED = {
    "Qwen2.5-1.5B-Instruct": "pass_rate_qwen25_1p5b_instruct",
    "Qwen2.5-7B-Instruct": "pass_rate_qwen25_7b_instruct",
    "Qwen2-1.5B": "pass_rate_qwen2_1p5b",
}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def near_twin_share(words):
    cosines = (words @ words.T).toarray()
    np.fill_diagonal(cosines, 0)
    return (cosines.max(1) > 0.7).mean()


def measure(pool, draws, settings):
    texts = pool["prompt"].map(lambda messages: messages[-1]["content"])
    words, lengths = TfidfVectorizer(sublinear_tf=True).fit_transform(texts), texts.str.len().to_numpy()
    for recorded, column in RECORDED.items():
        rates = pool[column].to_numpy()
        for draw in draws:
            counted = pool.assign(drawn=np.random.default_rng([draw, 8]).binomial(8, rates))
            for method in METHOD_COLOURS:
                # The rivals break ties by the seed. IRDS has no ties, and its seed would only retrain the SAE.
                own = settings if method == "irds" else {**settings, "seed": draw}
                picks = irds.select(counted, 1500, MODEL, method=method, successes="drawn", rollouts=8, **own).indices
                yield {
                    "recorded_model": recorded,
                    "method": method,
                    "draw": draw,
                    "live_share": live_chance(rates[picks]).mean(),
                    "near_twins": near_twin_share(words[picks]),
                    "mean_length": lengths[picks].mean(),
                    "subjects": pool["type"].iloc[picks].nunique(),
                }


def draw_figure(table):
    figure, axes = panels(len(RECORDED), width=3.2)
    percent = table.assign(live_share=100 * table.live_share, near_twins=100 * table.near_twins)
    for axis, recorded in zip(axes, RECORDED, strict=True):
        data = percent[percent.recorded_model == recorded]
        first = axis is axes[0]
        sns.scatterplot(
            data,
            x="near_twins",
            y="live_share",
            hue="method",
            style="method",
            palette=METHOD_COLOURS,
            ax=axis,
            legend=first,
            s=40,
        )
        axis.set(
            title=recorded,
            xlabel="Picks with a near twin (%)",
            ylabel="Live share (%)" * first,
            xlim=(0, 30),
            ylim=(25, 100),
        )
    sns.move_legend(axes[0], "lower right", title=None)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-draw", type=int, default=0)
    parser.add_argument("-p", action="append", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    pool = pd.read_parquet(Path(os.environ.get("IRDS_DATA", "../shared/data")) / "pools" / "math_train.parquet")
    table = pd.DataFrame(
        measure(pool, range(arguments.first_draw, arguments.first_draw + 5), parse_overrides(arguments.p))
    )
    save_figure(draw_figure(table), table, Path("figures/subset_quality"))
    print(table.drop(columns="draw").groupby(["recorded_model", "method"], sort=False).mean().round(3))
