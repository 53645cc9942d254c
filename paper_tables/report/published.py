"""The paper's tables beside ours, and the claims in detail."""

from collections.abc import Iterator, Sequence

from paper_tables.checks import Check
from paper_tables.names import ACCURACIES, BEST, LOSSES, METRIC_TITLES, RULES, SIZES, rank
from paper_tables.paper import NumberKey, Paper
from paper_tables.report.formats import file_stem, with_best
from paper_tables.report.wording import interval_sentence
from paper_tables.study import Study, grouped
from paper_tables.table import BLANK, SIGN, Table, format_number

# Each table's file name, title, data set and metrics.
LAYOUTS: list[tuple[str, str, str, Sequence[str]]] = [
    ("tinystories", "TinyStories loss, nats per token", "tinystories", LOSSES),
    ("openwebtext", "OpenWebText loss, nats per token", "openwebtext", LOSSES),
    ("downstream", "Downstream accuracy of the OpenWebText models, %", "openwebtext", list(ACCURACIES)),
]
ACCURACY_SIGN = (
    "A gap is the first arm's accuracy minus the second's, in points, so positive favours the first."
)


def published_tables(study: Study, checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    """The paper's three tables, even if we have no result for them. Each variant at the paper's scale gets a copy."""
    modified = {(arm.first.setting, arm.label) for arm in study.arms if not arm.at_paper_scale}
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
        keys = {key for key in paper.numbers if key.dataset == dataset and key.metric in metrics}
        by_variant = grouped(ours, lambda check: check.variant or "") or {"": []}
        for variant, each in by_variant.items():
            caption = (
                "A stated number is from the paper's abstract or a summary of it, and a cited one is from a public "
                "reproduction. A difference is ours minus the paper's, in the table's unit."
            ) + interval_sentence(check.margin for check in each)
            column = "Ours"
            if any((check.setting, check.arm) in modified for check in each):
                caption = f"Runs outside the paper's protocol are not comparable with its numbers. {caption}"
                column = "Ours (other protocol)"
            yield Table(
                f"{title} [{variant}]" if variant else title,
                ["Size", "Rule", "Metric", column, "Paper", "Basis", "Difference", "Verdict"],
                list(_rows(keys, each, paper)),
                caption,
                file_stem(name, variant),
            )


def _rows(published: set[NumberKey], checks: list[Check], paper: Paper) -> Iterator[list[str]]:
    def key_of(check: Check) -> NumberKey:
        return NumberKey(check.dataset or "", check.size or "", check.rule or "", check.metric or "")

    def order(key: NumberKey) -> tuple[tuple[int, str], ...]:
        return rank(key.size, SIZES), rank(key.metric, METRIC_TITLES), rank(key.rule, RULES)

    by_key = grouped(checks, key_of)
    ours: dict[Check, str] = {}
    for (_, metric), rivals in grouped(checks, lambda check: (check.size, check.metric)).items():
        cells = [format_number(check.measured, metric, check.margin) for check in rivals]
        cells = with_best(cells, [check.measured for check in rivals], highest=metric in ACCURACIES)
        ours |= dict(zip(rivals, cells, strict=True))
    # A rule without any published number still gets a row, for its best loss or its accuracies.
    measured = {key for key in by_key if key.metric in (BEST, *ACCURACIES)}
    for key in sorted(published | measured, key=order):
        _, size, rule, metric = key
        title, theirs = METRIC_TITLES[metric], [BLANK, ""]
        if number := paper.numbers.get(key):
            theirs = [
                format_number(number.value, metric),
                f"{number.mark}, doubtful" if number.doubt else number.mark,
            ]
        for check in by_key.get(key, []):
            difference = format_number(check.difference, metric, signed=True)
            yield [size, check.arm, title, ours[check], *theirs, difference, check.verdict]
        if key not in by_key:
            # A run without a result has a check that names no metric.
            verdicts = {check.verdict for check in by_key.get(key._replace(metric=""), [])}
            state = "not measured"
            if verdicts:
                state = "diverged" if "mismatch" in verdicts else "missing"
            yield [size, rule, title, BLANK, *theirs, BLANK, state]


def reference_table(study: Study, paper: Paper) -> Table:
    measured = sorted(
        study.results.references.to_dict("records"), key=lambda row: (row["dataset"], row["model"])
    )
    rows = [
        [
            row["model"],
            format_number(row["val_loss"]),
            f"our validation tokens of {row['dataset']}",
            "measured",
        ]
        for row in measured
    ]
    rows += [
        [each.model, f"{each.val_loss:.2f}", "nanoGPT's split of openwebtext", each.mark]
        for each in paper.references
    ]
    return Table("Reference models", ["Model", "Loss", "Scored on", "Basis"], rows, name="references")


def claim_details(checks: Sequence[Check], paper: Paper) -> Iterator[Table]:
    for claim in paper.claims:
        rows = [
            [
                check.setting,
                part.note or "",
                format_number(part.gap, part.metric, part.tolerance, signed=True),
                str(part.seeds),
                part.verdict,
                "" if part.comparable else "not comparable",
                part.flags or "",
            ]
            for check in checks
            if check.claim == claim.number
            for part in check.parts
        ]
        if rows:
            header = [
                "Setting",
                "Comparison",
                "Step" if claim.best_step else "Gap (points)" if claim.accuracy_of else "Gap (nats)",
                "Seeds",
                "Verdict",
                "Protocol",
                "Flags",
            ]
            caption = "" if claim.best_step else ACCURACY_SIGN if claim.accuracy_of else SIGN
            parts = (part for check in checks if check.claim == claim.number for part in check.parts)
            if any(part.seeds == 1 and part.tolerance is not None for part in parts):
                caption += " With one seed, ± rests on the noise that we assume, not on a measured spread."
            yield Table(
                f"Claim {claim.number} ({claim.mark}): {claim.text}", header, rows, caption
            ).without_empty_columns()
