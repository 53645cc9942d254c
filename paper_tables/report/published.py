"""The paper's tables beside ours, and the claims in detail."""

from collections.abc import Iterator, Sequence

from paper_tables.checks import Check
from paper_tables.names import ACCURACIES, BEST, LOSSES, METRIC_TITLES, RULES, SIZES, rank
from paper_tables.paper import Cell, Paper
from paper_tables.report.formats import file_stem
from paper_tables.study import Study, grouped
from paper_tables.table import BLANK, Table, shown

# Each table's file name, title, data set and metrics.
LAYOUTS: list[tuple[str, str, str, Sequence[str]]] = [
    ("tinystories", "TinyStories loss, nats a token", "tinystories", LOSSES),
    ("openwebtext", "OpenWebText loss, nats a token", "openwebtext", LOSSES),
    ("downstream", "Downstream accuracy of the OpenWebText models, %", "openwebtext", list(ACCURACIES)),
]


def published_tables(study: Study, checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    """Each is there even with nothing of ours beside it, and repeats for each variant at the paper's scale."""
    modified = {(s.label, arm.label) for s in study.settings for arm in s.arms if not arm.at_paper_scale}
    levels = [
        check
        for check in checks
        if (check.kind, check.teleport) == ("level", "off")
        and check.size in SIZES
        and not (check.control or check.swept)
        and not (check.variant and (check.setting, check.arm) in modified)
    ]
    for name, title, dataset, metrics in LAYOUTS:
        ours = [check for check in levels if check.dataset == dataset and check.metric in (*metrics, None)]
        cells = {cell for cell in paper.numbers if cell[0] == dataset and cell[3] in metrics}
        for variant, each in (grouped(ours, lambda check: check.variant or "") or {"": []}).items():
            caption = "A mark says how we know the paper's number. ± is a 95% t interval over seeds."
            column = "Ours"
            if any((check.setting, check.arm) in modified for check in each):
                caption = f"Runs outside the paper's protocol are not comparable with its numbers. {caption}"
                column = "Ours (other protocol)"
            yield Table(
                f"{title} [{variant}]" if variant else title,
                ["Size", "Rule", "Metric", column, "Paper", "Mark", "Difference", "Verdict"],
                list(_rows(cells, each, paper)),
                caption,
                file_stem(name, variant),
            )


def _rows(published: set[Cell], checks: list[Check], paper: Paper) -> Iterator[list[str]]:
    def order(cell: Cell) -> tuple[tuple[int, str], ...]:
        _, size, rule, metric = cell
        return rank(size, SIZES), rank(metric, METRIC_TITLES), rank(rule, RULES)

    by_cell = grouped(checks, lambda c: (c.dataset or "", c.size or "", c.rule or "", c.metric or ""))
    # A rule without any published number still gets a row, for its best loss or its accuracies.
    for cell in sorted(published | {cell for cell in by_cell if cell[3] in (BEST, *ACCURACIES)}, key=order):
        dataset, size, rule, metric = cell
        title, theirs = METRIC_TITLES[metric], [BLANK, ""]
        if number := paper.numbers.get(cell):
            theirs = [
                shown(number.value, metric),
                f"{number.mark}, doubtful" if number.doubt else number.mark,
            ]
        for check in by_cell.get(cell, []):
            ours = shown(check.measured, metric, check.margin)
            difference = shown(check.difference, metric, signed=True)
            yield [size, check.arm, title, ours, *theirs, difference, check.verdict]
        if cell not in by_cell:
            # A run without a result has a check that names no metric.
            verdicts = {check.verdict for check in by_cell.get((dataset, size, rule, ""), [])}
            state = "diverged" if "mismatch" in verdicts else "missing" if verdicts else "not measured"
            yield [size, rule, title, BLANK, *theirs, BLANK, state]


def reference_table(study: Study, paper: Paper) -> Table:
    measured = sorted(
        study.results.references.to_dict("records"), key=lambda row: (row["dataset"], row["model"])
    )
    rows = [
        [row["model"], shown(row["val_loss"]), f"our validation tokens of {row['dataset']}", "measured"]
        for row in measured
    ]
    rows += [
        [each.model, f"{each.val_loss:.2f}", "nanoGPT's split of openwebtext", each.mark]
        for each in paper.references
    ]
    return Table("Reference models", ["Model", "Loss", "Scored on", "Mark"], rows, name="references")


def claim_details(checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    for claim in paper.claims:
        rows = [
            [
                check.setting,
                part.note or "",
                shown(part.measured, part.metric, part.tolerance, signed=True),
                str(part.seeds),
                part.verdict,
                "" if part.comparable else "not comparable",
            ]
            for check in checks
            if check.claim == claim.number
            for part in check.parts
        ]
        if rows:
            header = ["Setting", "Comparison", "Step" if claim.best_step else "By", "Seeds", "Verdict", ""]
            yield Table(
                f"Claim {claim.number} ({claim.mark}): {claim.text}", header, rows
            ).without_empty_columns()
