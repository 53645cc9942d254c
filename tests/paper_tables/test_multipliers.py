"""The compute multiplier, on laws whose truth is known and on a real ladder."""

import itertools
import math
import random
from statistics import median

import pandas as pd
import pytest

from paper_tables import Results, judge, write_report
from paper_tables.report.summary import summary

BASELINE = "gd-lie-trotter"
FLOPS = {"xs": 1e15, "s": 1e16, "m": 1e17, "l": 1e18, "xl": 1e19}


def law(flops):
    return 1.7 + 1070 * flops**-0.154  # Chinchilla's fit along its compute-optimal sizes, roughly.


def row(rule, size, flops, loss, seed=0, **more):
    axes = {"dataset": "web", "size": size, "rule": rule, "seed": seed, "protocol": "modified"}
    return axes | {"flops": flops, "final_val_loss": loss} | more


def ladder(multipliers, seeds=3, noise=0.002, draw=0, **more):
    rng, rows = random.Random(draw), []
    for seed in range(seeds):
        for rule, gains in ((BASELINE, dict.fromkeys(FLOPS, 1)), ("mine", multipliers)):
            for size, gain in gains.items():
                cells = {key: value(rule, FLOPS[size], seed) for key, value in more.items()}
                rows.append(
                    row(rule, size, FLOPS[size], law(gain * FLOPS[size]) + rng.gauss(0, noise), seed, **cells)
                )
    return Results(pd.DataFrame(rows))


def multipliers(results, kind="multiplier"):
    return {
        check["size"]: check for check in (each.as_dict() for each in judge(results)) if check["kind"] == kind
    }


def test_a_planted_multiplier_is_found_and_none_is_read_beyond_the_baselines_losses():
    results = ladder({"xs": 0.5, "s": 2, "m": 3, "xl": 2})
    found = multipliers(results)
    assert {size: check["measured"] for size, check in found.items()} == pytest.approx(
        {"s": 2, "m": 3}, rel=0.03
    )
    assert (found["s"]["rule"], found["s"]["flops"]) == ("mine", 1e16)
    bounds = multipliers(results, "multiplier-bound")
    assert (bounds["xs"]["high"], bounds["xl"]["low"]) == (1, 1)
    assert "measured" not in bounds["xl"]


def test_the_interval_covers_seed_noise_that_dwarfs_the_interpolations_error():
    found = [multipliers(ladder({"m": 2}, noise=0.2, draw=draw))["m"] for draw in range(60)]
    assert sum(check["low"] < 2 < check["high"] for check in found) >= 54


def test_intervals_cover_planted_multipliers_on_a_real_ladder_with_sizes_left_out(shared):
    runs = pd.read_csv(shared / "results" / "olmo-ladder.csv").query("rerun == 0")
    runs["flops"] = 6.0 * runs["parameters"] * runs["tokens"]
    covered, widths = [], []
    for _, same in runs.groupby("chinchilla_multiple"):
        points = list(same[["size", "flops", "final_val_loss"]].itertuples(index=False))
        for left_out in (each for n in (1, 2, 3) for each in itertools.combinations(points[1:-1], n)):
            rows = [row(BASELINE, *point) for point in points if point not in left_out]
            rows += [row("mine", size, flops / 1.5, loss) for size, flops, loss in left_out]
            for check in multipliers(Results(pd.DataFrame(rows))).values():
                covered.append(check["low"] < 1.5 < check["high"])
                widths.append(check["high"] / check["measured"])
    print(f"{sum(covered)} of {len(covered)} cover, and the median interval is ± {median(widths) - 1:.0%}")
    assert len(covered) == 60
    assert sum(covered) >= 0.9 * len(covered)
    assert median(widths) < 1.4


def test_intervals_cover_them_too_when_the_ladders_lengths_form_one_curve(shared):
    """A size that was trained for too long then stands in for one that is missing, and flatters the arm."""
    runs = pd.read_csv(shared / "results" / "olmo-ladder.csv").query("rerun == 0")
    runs = runs.assign(flops=6.0 * runs["parameters"] * runs["tokens"]).sort_values("flops")
    runs["variant"] = "train.tokens_per_parameter=" + (20 * runs["chinchilla_multiple"]).astype(str)
    is_best = runs["final_val_loss"] == runs["final_val_loss"].cummin()
    covered, widths = [], []
    for left_out in (each for n in (1, 2, 3) for each in itertools.combinations(["370M", "760M", "1B"], n)):
        is_mine = runs["size"].isin(left_out)
        points = runs[~is_mine | is_best][["size", "flops", "final_val_loss", "variant"]]
        rows = [
            row(
                *(("mine", size, flops / 1.5) if size in left_out else (BASELINE, size, flops)),
                loss,
                variant=variant,
            )
            for size, flops, loss, variant in points.itertuples(index=False)
        ]
        for check in (each for each in judge(Results(pd.DataFrame(rows))) if each.kind == "multiplier"):
            covered.append(check.low < 1.5 < check.high)
            widths.append(check.high / check.measured)
    print(f"{sum(covered)} of {len(covered)} cover, and the median interval is ± {median(widths) - 1:.0%}")
    assert len(covered) == 52
    assert sum(covered) >= 0.9 * len(covered)


def test_seeds_that_do_not_pair_still_show_the_noise():
    covered = 0
    for draw in range(40):
        runs = ladder({"m": 1.1}, noise=0.05, draw=draw).runs
        runs.loc[runs["rule"] == "mine", "seed"] += 10
        check = multipliers(Results(runs))["m"]
        covered += check["low"] < 1.1 < check["high"]
    assert covered >= 36


def test_a_size_that_has_only_the_new_arm_at_several_lengths_gets_multipliers():
    rows = [
        row(BASELINE, size, FLOPS[size], law(FLOPS[size]), variant="train.steps=1")
        for size in ("xs", "s", "l", "xl")
    ]
    rows += [row("mine", "m", n * 1e17, law(n * 2e17), variant=f"train.steps={n}") for n in (1, 2)]
    found = [check.measured for check in judge(Results(pd.DataFrame(rows))) if check.kind == "multiplier"]
    assert found == pytest.approx([2, 2], rel=0.05)


def test_a_seed_without_flops_has_those_of_the_other_seeds():
    runs = ladder({"m": 2}).runs
    runs.loc[0, "flops"] = None
    assert multipliers(Results(runs))["m"]["measured"] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(
    ("gains", "words"),
    [
        ({"xs": 1.5, "m": 2, "l": 4}, "The gain of mine grows with scale"),
        ({"xs": 4, "m": 2, "l": 1.2}, "The gain of mine shrinks with scale"),
        ({"xs": 1.1, "m": 1.1, "l": 1.1}, "The gain of mine holds with scale"),
        ({"xs": 3, "l": 3.3}, "cannot tell"),
        ({"s": 0.9, "xl": 0.9}, "There is no gain from mine at either end"),
        ({"s": 0.3, "xl": 0.8}, "There is no gain from mine at either end"),
        ({"xs": 1.1, "l": 1.1, "xl": 1e-5}, "The gain of mine shrinks with scale"),
        ({"xs": 3, "xl": 3}, "At xl its loss lies beyond the baseline's range"),
    ],
)
def test_the_summary_says_how_the_gain_changes(gains, words):
    results = ladder(gains)
    assert words in summary(results, judge(results)).opening[1]


def test_one_seed_of_a_miniature_gets_an_interval_that_covers_a_miniatures_noise():
    """Runs of 1e12 FLOPs on `sotu` and TinyStories differ between seeds by up to 0.014 nats."""
    covered = 0
    for draw in range(60):
        runs = ladder({"l": 1.01}, seeds=1, noise=0.014, draw=draw).runs
        check = multipliers(Results(runs.assign(flops=runs["flops"] / 1e6)))["l"]
        covered += check["low"] < 1.01 < check["high"]
    assert covered >= 54


def test_it_is_given_in_time_only_for_long_runs_on_one_kind_of_hardware():
    def in_time(scale, hardware, **more):
        def seconds(rule, flops, seed):
            return scale * flops * (1.25 if rule == "mine" else 1) * (1 + seed / 100)

        found = multipliers(ladder({"m": 2}, seconds=seconds, hardware=hardware, **more))
        return found["m"].get("time_measured")

    assert in_time(1e-14, lambda *_: "H100") == pytest.approx(2 / 1.25, rel=0.03)
    assert in_time(1e-16, lambda *_: "H100") is None
    assert in_time(1e-14, lambda rule, *_: rule) is None
    assert (
        in_time(1e-14, lambda *_: "H100", execution=lambda _, flops, seed: f"ranks {1 + (flops > 1e17)}")
        is None
    )


def test_lengths_join_the_baselines_curve_and_a_wasteful_point_does_not():
    rows = [row(BASELINE, "s", n * 1e16, law(n * 1e16), variant=f"train.steps={n}") for n in (1, 4, 16)]
    rows.append(row(BASELINE, "l", 6e16, law(2e16), variant="train.steps=1"))
    rows.append(row("mine", "s", 4e16, law(8e16), variant="train.steps=4"))
    assert multipliers(Results(pd.DataFrame(rows)))["s"]["measured"] == pytest.approx(2, rel=0.02)


def test_a_longer_run_at_the_top_does_not_widen_the_intervals_below():
    """The curve bends sharply at its small end, which is no step from a change of length."""
    runs = ladder({"m": 1.5}).runs.assign(variant="train.steps=1")
    runs.loc[runs["size"] == "xs", "final_val_loss"] += 3
    longer = pd.DataFrame(
        [row(BASELINE, "xl", 2e19, law(2e19), seed, variant="train.steps=2") for seed in range(3)]
    )
    before, after = (multipliers(Results(each))["m"] for each in (runs, pd.concat([runs, longer])))
    assert after["high"] == pytest.approx(before["high"], rel=0.02)


def test_an_arm_with_a_diverged_seed_has_no_multiplier():
    runs = ladder({"s": 2, "m": 2}).runs
    runs.loc[(runs["rule"] == "mine") & (runs["size"] == "m") & (runs["seed"] == 0), "final_val_loss"] = (
        math.inf
    )
    assert list(multipliers(Results(runs))) == ["s"]


def test_the_report_opens_with_the_two_figures_and_folds_the_sizes_away(tmp_path):
    results = ladder({"xs": 4, "m": 2, "xl": 1.2})
    write_report(results, judge(results), tmp_path)
    opening, *sections = (tmp_path / "report.md").read_text().split("\n## ")
    assert opening.index("figures/scaling-loss.png") < opening.index("figures/scaling-multiplier.png")
    assert sections[0].startswith("Scaling")
    assert all("<details>" in section for section in sections if section.startswith("web"))


def opening(results, checks=None):
    return " ".join(summary(results, judge(results) if checks is None else checks).opening)


def test_an_edit_of_the_plugin_between_sizes_is_no_trend():
    gains = {"s": 3, "l": 1.2}
    assert "shrinks" in opening(ladder(gains))
    edited = ladder(gains, plugin=lambda rule, flops, seed: f"code-{flops > 1e17}" * (rule == "mine"))
    assert "mine gets no trend" in opening(edited)


@pytest.mark.parametrize(("top", "words"), [(1.02, "cannot tell"), (3, "grows")])
def test_a_bound_decides_a_trend_only_beyond_seed_noise(top, words):
    results = ladder({"s": 0.5, "xl": top}, noise=0.01, draw=2)
    assert multipliers(results, "multiplier-bound")["xl"]["low"] == 1
    assert words in opening(results)


def test_a_rise_that_stays_below_one_is_not_called_a_gain_without_saying_so():
    assert "At neither end is it surely a gain" in opening(ladder({"s": 0.4, "l": 1.0}))


def test_the_trend_rests_on_all_sizes_whichever_are_shown():
    results = ladder({"s": 1.5, "m": 3, "l": 1.5})
    part = [check for check in judge(results) if check.as_dict().get("size") in ("s", "m")]
    assert "grows" not in opening(results)
    assert opening(results, part) == opening(results)
