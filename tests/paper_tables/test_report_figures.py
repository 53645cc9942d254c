"""What the figures show. The tests read matplotlib's own objects, or the pixels where only those can tell."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.text import Text

from paper_tables import ReportSettings, TableError, judge
from paper_tables.judging.speedups import speedups
from paper_tables.judging.study import Study
from paper_tables.report.canvas import Canvas
from paper_tables.report.figures import Figures
from tests.paper_tables.own_study import own_study, stopped
from tests.paper_tables.synthetic import curve, published_rows, results, run

STEPS = np.arange(0, 101, 10)
LONG = "A very long name for a baseline that was widened until it had as many parameters"


def figures_of(found):
    """The matplotlib figures by name. None is saved, as that takes most of the time."""
    drawn = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Canvas, "render", lambda canvas, name, caption, dpi=0: drawn.update({name: canvas.figure})
        )
        study = Study(found)
        draw = Figures(study)
        draw.final_gaps(judge(found))
        draw.of_sweeps()
        draw.speedups(list(speedups(study)))
        for group in study.compared:
            draw.of_group(group)
    return {
        name.removesuffix("-sotu-tiny").removesuffix("-openwebtext-small"): f for name, f in drawn.items()
    }


def text_of(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def legend_of(figure):
    (legend,) = figure.legends
    return dict(zip((text.get_text() for text in legend.texts), legend.legend_handles, strict=True))


def with_gaps(**gaps):
    rows = [run(rule, 3 + gap) for rule, gap in ({"gd-lie-trotter": 0} | gaps).items()]
    curves = [curve(row, STEPS, row["best_val_loss"] + 1 - STEPS / 100) for row in rows]
    return results(*rows, curves=pd.concat(curves))


@pytest.fixture(scope="module")
def own():
    return figures_of(own_study())


@pytest.fixture(scope="module")
def styled():
    names, colours = {"mine-lie-trotter": "$Ours$", "wider": LONG}, {"gd-lie-trotter": "#009e73"}
    order = ["mine-lie-trotter", "wider"]
    return figures_of(own_study(names=names, colours=colours, order=order, titles=False, baseline="wider"))


def test_the_user_sets_names_colours_and_order_and_can_drop_titles(own, styled):
    for name in ("validation", "sweep-optim-muon-lr", "logged-attention-entropy-by-layer"):
        legend = legend_of(styled[name])
        assert [label[:6] for label in legend] == ["$Ours$", "A very", "GD+Lie", "Nester"]
        assert legend["GD+Lie-Trotter"].get_color() == "#009e73"
        assert len({to_hex(line.get_color()) for line in legend.values()}) == 4
    assert all("sotu tiny (not the paper's protocol)" in text_of(figure) for figure in own.values())
    assert not any("sotu" in text_of(figure) for figure in styled.values())


@pytest.mark.parametrize("name", ["final-gaps", "gap", "sweep-optim-muon-lr"])
def test_long_names_stay_inside_the_figure(styled, name):
    figure = styled[name]
    renderer = FigureCanvasAgg(figure).get_renderer()
    drawn, whole = figure.get_tightbbox(renderer), figure.bbox_inches.padded(0.01)
    assert whole.contains(*drawn.p0)
    assert whole.contains(*drawn.p1)


def test_a_control_differs_from_its_baseline_in_colour_and_marker(own):
    legend = legend_of(own["validation"])
    plain, wider = legend["GD+Lie-Trotter"], legend["GD+Lie-Trotter (wider)"]
    assert plain.get_color() != wider.get_color()
    assert plain.get_marker() != wider.get_marker()


def test_an_unknown_colour_is_refused():
    with pytest.raises(TableError, match="gd-lie-trotter's colour 'blu' is unknown"):
        figures_of(results(run(), report=ReportSettings(colours={"gd-lie-trotter": "blu"})))


@pytest.mark.parametrize("name", ["validation", "gap", "scalars-beta"])
def test_no_line_hides_an_equal_one(name):
    found = with_gaps(a=0.1, b=0.1, c=0.1)
    scalars = [(run, layer, "beta", 0.5) for run in found.runs["id"] for layer in range(3)]
    found = replace(found, scalars=pd.DataFrame(scalars, columns=["id", "layer", "name", "value"]))
    figure = figures_of(found)[name]
    figure.set_dpi(200)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    left, bottom, right, top = figure.axes[-1].bbox.extents.astype(int)
    pixels = np.asarray(canvas.buffer_rgba())[::-1][bottom + 3 : top, left + 3 : right, :3] / 255
    for label, line in legend_of(figure).items():
        assert np.isclose(pixels, to_rgb(line.get_color()), atol=0.02).all(axis=-1).sum() > 20, label


@pytest.mark.parametrize("gaps", [(-0.34, -0.008, 0.14), (-0.0004, 0.0001, 0.0004)], ids=["large", "small"])
def test_the_labels_of_a_narrow_axis_do_not_touch(gaps, monkeypatch):
    figures, render = [], Canvas.render

    def keep_figure(canvas, *arguments, **options):
        figures.append(canvas.figure)
        return render(canvas, *arguments, **options)

    monkeypatch.setattr(Canvas, "render", keep_figure)
    found = with_gaps(**{f"{LONG} {number}": gap for number, gap in enumerate(gaps)})
    Figures(Study(found)).final_gaps([])
    (panel,) = figures[0].axes
    renderer = FigureCanvasAgg(figures[0]).get_renderer()
    labels = panel.get_xticklabels()
    boxes = [label.get_window_extent(renderer).padded(2) for label in labels]
    assert not any(left.overlaps(right) for left, right in pairwise(boxes))
    assert 0 in [label.get_position()[0] for label in labels]
    assert len(labels) >= 3


def test_gap_axes_name_their_baseline_and_their_unit(own, styled):
    for name in ("final-gaps", "gap"):
        assert "loss minus that of GD+Lie-Trotter (nats per token" in text_of(own[name])
        assert f"loss minus that of {LONG} (nats per token" in text_of(styled[name])


def test_an_unfair_gap_has_a_dagger_and_a_fair_one_has_none(own, styled):
    for name in ("final-gaps", "gap"):
        assert "Nesterov+Lie-Trotter †" in text_of(own[name])  # It is 60% larger than the plain baseline.
        assert "Nesterov+Lie-Trotter †" not in text_of(styled[name])
        assert "$Ours$ †" in text_of(styled[name])  # Its best learning rate is the highest that was tried.


def test_the_papers_gaps_are_drawn_only_where_they_apply():
    def papers_gaps(found):
        lines = figures_of(found)["final-gaps"].axes[0].lines
        return [line.get_xdata()[0] for line in lines if line.get_marker() == "|"]

    rows = [run("gd-lie-trotter", 3.0), run("nesterov-lie-trotter", 2.95)]
    assert papers_gaps(results(*rows)) == [pytest.approx(-0.07)]
    assert papers_gaps(results(*rows).with_baseline("nesterov-lie-trotter")) == []
    assert papers_gaps(results(*(row | {"protocol": "modified"} for row in rows))) == []


def test_without_titles_the_protocol_warning_stays_beside_the_papers_gaps():
    rows = [row for row in published_rows() if (row["dataset"], row["size"]) == ("openwebtext", "small")]
    rows.append(run(control="wider", protocol="modified"))
    text = text_of(figures_of(results(*rows, report=ReportSettings(titles=False)))["final-gaps"])
    assert "The paper's gap" in text
    assert "not the paper's protocol" in text


def test_a_sweep_shows_loss_against_the_learning_rate_on_a_log_axis(own):
    figure = own["sweep-optim-muon-lr"]
    (panel,) = figure.axes
    assert [label.get_text() for label in panel.get_xticklabels()] == ["0.01", "0.02", "0.04"]
    assert np.diff(panel.get_xticks(), 2) == pytest.approx(0)
    assert [2.05, 2.0, 2.03] in [list(line.get_ydata()) for line in panel.lines]
    assert [line.get_xdata()[0] for line in panel.lines if line.get_marker() == "x"] == [
        panel.get_xticks()[2]
    ]


def test_a_plugins_number_is_drawn_by_layer_at_the_end_and_by_step(own):
    by_layer = own["logged-attention-entropy-by-layer"].axes[0].lines[0]
    assert by_layer.get_xydata().tolist() == [[0, 2], [1, 1.75], [2, 1.5], [3, 1.25]]
    by_step = own["logged-attention-entropy-by-step"].axes[0].lines[0]
    assert by_step.get_xydata()[[0, -1]].tolist() == [[0, 3], [400, 1.625]]


@pytest.mark.parametrize(("where", "runs"), [("seed < 2", 8), ("seed == 1", 4)])
def test_each_unfinished_run_has_a_marked_line_and_enters_no_mean(where, runs):
    figures = figures_of(stopped(own_study(seeds=2), 140, where))
    for name, count in {"validation": runs, "train": runs, "gap": runs * 3 // 4}.items():
        lines = figures[name].axes[0].lines
        assert [line.get_xdata()[-1] for line in lines if line.get_marker() == ">"] == [140] * count
        assert "Unfinished run" in legend_of(figures[name])
        assert not figures[name].axes[0].collections  # No band, which would take two finished seeds.
    assert ("final-gaps" in figures) == (runs == 4)


def test_a_run_that_has_just_started_is_not_buried_under_its_markers():
    lines = figures_of(stopped(own_study(seeds=2), 40, "seed == 1"))["validation"].axes[0].lines
    marked = [line.get_xdata() for line in lines if line.get_linestyle() == "None"]
    assert len(marked) == 8
    assert min(step for steps in marked for step in np.diff(steps)) > 100


def test_unfinished_runs_of_a_sweep_are_drawn():
    rows = [run(loss=None, status="running", tuning=True, tuned=f"lr={lr}") for lr in (1, 2)]
    figures = figures_of(results(*rows, curves=pd.concat(curve(row, STEPS, 3.0) for row in rows)))
    assert sum(line.get_marker() == ">" for line in figures["sweep-validation"].axes[0].lines) == 2


def test_a_speedup_says_which_arms_teleport():
    arms = [("off", ""), ("on", ""), ("off", "larger-qk")]
    rows = [run(teleport=teleport, control=control) for teleport, control in arms]
    curves = pd.concat(curve(row, STEPS, 5 - STEPS / 100) for row in rows)
    text = text_of(figures_of(results(*rows, curves=curves))["speedup-steps"])
    assert (text.count("+teleport"), text.count("(larger-qk)")) == (1, 1)


def test_a_single_validation_gets_one_panel_and_a_band_that_can_be_seen():
    gaps = {("gd-lie-trotter", 0): 0, ("gd-lie-trotter", 1): 0, ("mine", 0): -0.1, ("mine", 1): -0.2}
    rows = [run(rule, 3 + gap, seed=seed) for (rule, seed), gap in gaps.items()]
    curves = pd.concat([curve(row, [0, 100], [9, row["best_val_loss"]]) for row in rows])
    (panel,) = figures_of(results(*rows, curves=curves))["gap"].axes
    (band,) = panel.collections
    assert band.get_linewidth() > 0


def test_a_sweep_tells_an_arm_from_the_same_arm_with_teleportation():
    trials = (
        run(teleport=teleport, tuning=True, tuned=f"lr={lr}", final_val_loss=3 + lr)
        for teleport in ("off", "on")
        for lr in (1, 2)
    )
    lines = legend_of(figures_of(results(run(), *trials))["sweep-lr"]).values()
    assert len({line.get_linestyle() for line in lines}) == 2


def test_the_numbers_of_one_tensor_of_scalars_share_a_figure_under_its_name():
    row, names = run("mine"), ("alpha.0", "alpha.1", "mlp.mu", "w.0")
    scalars = [
        {"id": row["id"], "layer": layer, "name": name, "value": 1.0} for name in names for layer in (0, 1)
    ]
    drawn = figures_of(results(row, scalars=pd.DataFrame(scalars)))
    assert {name: len(drawn[name].axes) for name in drawn} == {
        "scalars-alpha": 2,
        "scalars-mu": 1,
        "scalars-w": 1,
    }
    assert "mlp μ" in text_of(drawn["scalars-mu"])
