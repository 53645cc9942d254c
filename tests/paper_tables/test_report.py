import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

from paper_tables import Results, TableError, judge, load_paper, read_results, read_table, write_report
from paper_tables.report.formats import file_stem, latex_text
from tests.paper_tables.own_study import own_study, stopped
from tests.paper_tables.synthetic import grid, published_rows, results, run, with_only_claim

HOSTILE = "=<b>[a]_1 & $x^{2}$ 50% | \\input é"


def report(found, folder, **options):
    return write_report(found, judge(found), folder, **options).read_text(encoding="utf-8")


def unfolded(page):
    """What a browser shows before any click."""
    while "<details" in page:
        page = re.sub(r"<details(?:(?!<details).)*?</details>", "", page, flags=re.DOTALL)
    return page


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def undrawn(monkeypatch):
    """Skips turning figures into PNG and PDF, which is most of a report's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *arguments, **options: None)


@pytest.fixture(scope="module")
def small():
    """A miniature of the paper's setting, with a user's rule, a diverged run and a running one."""
    found = grid(
        [("openwebtext", "small")], ("gd-lie-trotter", "polyak-euler", "gd-strang", HOSTILE), seeds=2
    )
    found.runs.loc[[2, 5], "status"] = ["diverged", "running"]
    return found


@pytest.fixture(scope="module")
def folder(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    report(small, folder)
    return folder


def test_every_figure_comes_as_png_and_as_a_column_wide_pdf_without_type_3_fonts(folder):
    kinds = ("validation", "train", "gap", "compute", "teleport", "energies")
    kinds += ("scalars-mu", "scalars-beta", "scalars-gamma")
    names = {f"{kind}-openwebtext-small" for kind in kinds} | {"final-gaps", "speedup-steps"}
    assert set(files(folder / "figures")) == {
        f"{name}.{suffix}" for name in names for suffix in ("png", "pdf")
    }
    for name in names:
        pdf = (folder / "figures" / f"{name}.pdf").read_bytes()
        assert b"/Type3" not in pdf
        assert b"/MediaBox [ 0 0 234 " in pdf


def test_the_page_needs_no_other_file(folder):
    targets = re.findall(r'(?:src|href)="(.{5})', (folder / "report.html").read_text(encoding="utf-8"))
    assert set(targets) == {"data:", "#sect"}


def test_a_small_run_never_looks_like_the_papers(folder):
    assert "## OpenWebText small (not the paper's protocol)" in (folder / "report.md").read_text("utf-8")
    table = (folder / "tables" / "openwebtext.tex").read_text(encoding="utf-8")
    assert "Ours (other protocol)" in table
    assert r"2.990 & stated & not-comparable \\" in table
    assert "not comparable with its numbers" in (folder / "methods.txt").read_text(encoding="utf-8")


def test_users_names_stay_text(folder):
    for name in ("report.html", "report.md"):
        page = (folder / name).read_text(encoding="utf-8")
        assert "<b>" not in page
        assert "=&lt;b&gt;" in page
    for name in ("results.csv", "verdicts.csv", "curves.csv"):
        assert f"'{HOSTILE}" in set(pd.read_csv(folder / name)["rule"])


def test_results_csv_gives_the_same_verdicts_again(small, folder):
    again = replace(small, runs=read_results(folder / "results.csv"))
    assert judge(again) == judge(small)


def test_curves_csv_marks_unfinished_runs(small, folder):
    curves, runs = pd.read_csv(folder / "curves.csv"), small.runs.query("status != 'diverged'")
    assert set(zip(curves["id"], curves["status"], strict=True)) == set(
        zip(runs["id"], runs["status"], strict=True)
    )
    assert "running" in set(curves["status"])


def test_a_table_is_a_bare_tabular_with_a_comment_at_its_end(folder):
    for path in folder.glob("tables/*.tex"):
        assert re.fullmatch(r"(?s)\\begin\{tabular\}.*\\end\{tabular\}%[^\n]*\n", path.read_text("utf-8"))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_table_and_figure_fits_a_column_of_a_two_column_paper(folder, tmp_path):
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    preamble = manual.split("```latex")[1].split("...")[0]
    parts = [rf"\fittable{{{path}}}" for path in sorted(folder.glob("tables/*.tex"))]
    parts += [rf"\includegraphics[width=\columnwidth]{{{path}}}" for path in folder.glob("figures/*.pdf")]
    letters = " ".join(latex_text(chr(code)) for code in range(0x400))
    lines = [
        rf"\documentclass[twocolumn]{{article}}{preamble}\begin{{document}}",
        *(rf"\begin{{center}}{part}\end{{center}}" for part in parts),
        rf"\raggedright\input{{{folder / 'methods.tex'}}} {letters}\end{{document}}",
    ]
    (tmp_path / "main.tex").write_text("\n".join(lines), encoding="utf-8")
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "main.tex"], cwd=tmp_path, capture_output=True
    )
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log
    assert "Overfull" not in log


def test_the_page_opens_with_the_users_own_result_and_folds_the_rest(tmp_path, undrawn):
    drawn = []
    found = own_study(names={"mine-lie-trotter": "Ours"})
    page = report(found, tmp_path, progress=lambda settings: drawn.extend(settings) or settings)
    assert [group.key.label for group in drawn] == ["sotu tiny"]
    assert "figures/final-gaps.pdf" in page.split("</header>")[0]
    assert "not measured" in page
    assert "not measured" not in unfolded(page)
    assert "Ours beats Nesterov+Lie-Trotter" in unfolded(page).split("<table>")[1]
    assert "Ours" in unfolded(page).split("<table>")[2]
    assert re.search(r">Ours</td>\s*<td[^>]*>mine-lie-trotter<", page)
    assert "parameters +59.7%" in unfolded(page)


def test_one_seed_promises_no_interval(tmp_path, undrawn):
    page = report(grid(rules=["gd-lie-trotter", "nesterov-lie-trotter"], steps=40), tmp_path)
    assert "One seed gives no interval" in page
    assert not re.search("95%|±|Bonferroni", unfolded(page))


def test_before_any_run_has_finished_the_page_opens_with_the_curves_so_far(tmp_path, undrawn):
    page = report(stopped(own_study(seeds=1), 140, "seed == 0"), tmp_path)
    assert "figures/validation-sotu-tiny.pdf" in page.split("</header>")[0]
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert (curves["id"].nunique(), curves["step"].max(), set(curves["status"])) == (4, 140, {"running"})


def test_the_same_results_give_the_same_bytes_in_any_order_and_style(tmp_path):
    found = grid(rules=["gd-lie-trotter", "gd-euler"], seeds=2, steps=40)
    found = Results(found.runs.query("teleport == 'off'"), found.curves.drop(columns="train_loss"))
    report(found, tmp_path / "a")
    with matplotlib.rc_context({"axes.grid": True}):
        report(Results(found.runs[::-1], found.curves[::-1]), tmp_path / "b")
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_only_our_own_stale_files_are_removed(tmp_path, undrawn):
    report(results(*published_rows()), tmp_path)
    assert (tmp_path / "figures" / "final-gaps.pdf").exists()
    (tmp_path / "figures" / "mine.pdf").write_text("the author's")
    report(results(run(status="queued")), tmp_path)
    assert set(files(tmp_path / "figures")) == {"mine.pdf"}
    assert not (tmp_path / "tables" / "gaps.tex").exists()


@pytest.mark.parametrize("rows", [(), (run(status="pending"),)])
def test_without_a_finished_run_the_papers_tables_still_appear(tmp_path, rows):
    page = report(results(*rows), tmp_path)
    assert "No run has a result yet" in page
    assert all(number in page for number in ("1.078", "2.702", "31.8"))


def test_the_report_names_a_corrected_table(tmp_path):
    (tmp_path / "v2.csv").write_text("dataset,size,rule,best_val_loss\nowt,small,gd-euler,3.456\n")
    page = report(results(), tmp_path, paper=load_paper(tmp_path / "v2.csv"))
    assert "corrected in v2.csv" in page
    assert "3.456" in page


def test_the_report_lists_the_claims_of_the_callers_paper(tmp_path, undrawn):
    paper = with_only_claim(3, number=9, title="My own claim")
    found = results(*published_rows())
    write_report(found, judge(found, paper), tmp_path, paper=paper)
    table = (tmp_path / "tables" / "claims.tex").read_text(encoding="utf-8")
    assert "9 My own claim & holds" in table
    assert "Nesterov" not in table


def test_an_unknown_baseline_is_refused(tmp_path):
    with pytest.raises(TableError, match="Choose among: gd-lie-trotter"):
        report(results(run()), tmp_path, baseline="gd-lie-troter")


def test_a_path_may_be_a_string(tmp_path, undrawn):
    found = results(run())
    write_report(found, judge(found), str(tmp_path))
    assert len(read_table(str(tmp_path / "results.csv")).runs) == 1
    assert load_paper(str(tmp_path / "results.csv")).corrections == "results.csv"


def test_file_names_are_safe_and_distinct():
    stems = {file_stem("gap", name) for name in ("../a", "a", "A", "lr=0.1", "lr=0-1")}
    assert len(stems) == 5
    assert all(re.fullmatch(r"[a-z0-9-]+", stem) for stem in stems)


def test_two_groups_whose_names_join_alike_each_keep_their_table(tmp_path, undrawn):
    report(results(run(size="small-wide", loss=3.5), run(variant="wide", loss=4.5)), tmp_path)
    tables = [file.read_text() for file in sorted(tmp_path.glob("tables/paired-*"))]
    assert sorted(loss for text in tables for loss in ("3.500", "4.500") if loss in text) == [
        "3.500",
        "4.500",
    ]


def test_a_miniature_is_marked_even_where_the_paper_has_no_number(tmp_path):
    miniature = {"dataset": "tinystories", "size": "medium", "protocol": "modified"}
    report(results(run(**miniature), run(**miniature, variant="wide")), tmp_path)
    assert "Ours (other protocol)" in (tmp_path / "tables" / "tinystories.tex").read_text()
    assert not (tmp_path / "tables" / "tinystories-wide.tex").exists()
