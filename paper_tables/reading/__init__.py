"""Reads a CSV of results or of curves. Anything ambiguous is an error, and anything left out is named in a warning.

Rows become runs in one way for both. In a table of results a run has one row, and in a table of curves it has many.
"""

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise, product
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from paper_tables.names import ACCURACIES, BEST, FINAL, LOSSES, RULES, SIZES
from paper_tables.paper import Number, NumberKey, Paper, protocol, published
from paper_tables.reading.columns import (
    COUNTS,
    LOGGED,
    NOT_GIVEN,
    YES_OR_NO,
    YES_OR_NO_COLUMNS,
    departures,
    likely_typo_of,
    name_in,
    normalise,
    parser_of,
    setting_in,
    setting_value,
    spellings,
)
from paper_tables.reading.csv_file import UNDECODED, Cells, CsvFile
from paper_tables.results import DEFAULTS, REQUIRED, UNFINISHED, Results, Run, parse_runs
from paper_tables.table import TableError, join_distinct

Values = dict[str, Any]  # The values of a row or a run, without the empty ones.
# A curve is whole within this share of its length, because many loops stop one interval before the last validation.
END = 0.01
# Its lowest loss is the run's best only if no two validations are further apart than this share.
WIDEST_GAP = 0.1
OTHER_UNIT = re.compile(rf"\b(bits?|bp[bc]|ppl|perplexity|std|sd)\b|[%×{UNDECODED}]", re.IGNORECASE)
AS_A_LOG = "If each row is a step of training, use --column step=THEIRS --column val_loss=THEIRS."
TELL_APART = "Remove one, or tell the runs apart with --column seed=THEIRS or --column variant=THEIRS."


class Row(NamedTuple):
    line: int
    values: Values


def read_results(path: Path | str, own_names: Collection[str] = ()) -> pd.DataFrame:
    """The `runs` table of `read_table`, without its warnings."""
    return read_table(path, own_names).runs


def read_table(
    path: Path | str,
    own_names: Collection[str] = (),
    *,
    columns: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    is_baseline: bool = False,
) -> Results:
    """Reads a CSV that has a row for each run, or for each logged step. Only the latter gives `curves`.

    `own_names` are the user's own rules, data sets and sizes, which may look like typos of ours.
    `columns` maps our name for a column to the file's, and `labels` gives every row a value.
    A baseline must show that it is whole, because a run that it lost would go unchecked.
    """
    file = CsvFile(Path(path), columns or {}, labels or {})
    of_curves = _holds_curves(file)
    _check_columns(file, of_curves)
    if not (texts := file.rows()):
        raise TableError(f"{path} has a header but no rows. Add a row for each run.")
    _check_decimal_marks(file, texts)
    _check_last_row(file, texts, is_baseline, of_curves)
    rows = [_parsed(file, line, row, tuple(own_names)) for line, row in texts.items()]
    _spell_alike(rows)
    records, modified, points = {}, {}, []
    for of_run in _by_run(file, rows) if of_curves else ([row] for row in rows):
        line, given = of_run[0].line, _stated_settings(file, of_run)
        record = DEFAULTS | {column: value for row in of_run for column, value in row.values.items()}
        if of_curves:
            record["id"] = (_is_our_curves(file) and record.get("id")) or f"row {line}"
            curve = _curve(file, of_run)
            points += [{"id": record["id"], "step": step, **losses} for step, losses in curve.items()]
            record |= _outcome(of_run[-1].values, curve, _last_number(given, "train.steps"))
            given |= {column: [record["step"]] for column in given if setting_in(column) == "step"}
        record["status"] = _status(of_run, record, given)
        if record["status"] != "diverged":
            _check_unread_losses(file, of_run)
        if record["protocol"] == "paper" and (reasons := _departures(record, given)):
            modified[line] = reasons
            record |= {"protocol": "modified", "deviations": reasons}
        records[line] = record
    superseded = [] if of_curves else list(_drop_superseded(file, records))
    warnings = (*file.warnings(), *superseded, *_warnings(file, rows, modified, len(modified) < len(records)))
    return Results(_runs_table(file, records), curves=pd.DataFrame(points), warnings=warnings)


def load_paper(corrections: Path | str | None = None) -> Paper:
    """The paper's numbers and claims. Numbers in `corrections`, a CSV of results, replace or add to them."""
    if corrections is None:
        return published()
    table, name, numbers = read_table(corrections), Path(corrections).name, {}
    for run in parse_runs(table.runs):
        arm, where = run.arm, f"{corrections}: {run.arm.group().label}, {run.arm.rule}"
        if not (protocol(arm.dataset, arm.size) and arm.rule in RULES and arm.teleport == "off"):
            raise TableError(f"{where} is not a cell of the paper's tables. Remove the row.")
        if run.status == "diverged":
            raise TableError(f"{where} has a loss that is not finite. Leave unknown cells empty.")
        if run.status in UNFINISHED or run.text("protocol") != "paper":
            raise TableError(f"{where} is not a finished run of the paper's protocol. Remove the row.")
        for metric in (*LOSSES, *ACCURACIES):
            if (value := run.number(metric)) is not None:
                if (key := NumberKey(arm.dataset, arm.size, arm.rule, metric)) in numbers:
                    raise TableError(f"{where} is corrected twice. Keep one row for it.")
                numbers[key] = Number(value=value, mark="corrected", source=name)
    changes = {"corrections": name, "warnings": table.warnings}
    return published().model_copy(update=changes | {"numbers": published().numbers | numbers})


def _is_our_results(file: CsvFile) -> bool:
    """A report's results.csv may have columns that only the verdicts know. None of them is a typo or a setting."""
    return {"recipe", "protocol"} <= set(file.columns)


def _is_our_curves(file: CsvFile) -> bool:
    return {"id", "control", "tuning"} <= set(file.columns)


def _holds_curves(file: CsvFile) -> bool:
    """A tracker's list of runs has a step and a val_loss too, but beside a state or a best or final loss."""
    lists_runs = {*LOSSES, "state"} & set(file.columns) and "val_loss" not in file.named
    return "val_loss" in file.columns and "step" in map(setting_in, file.columns) and not lists_runs


# Checks of the table as a whole.


def _check_columns(file: CsvFile, of_curves: bool) -> None:
    absent = spellings(loss for loss in LOSSES if loss not in file.columns)
    for column, index in file.places.items():
        title = file.titles[index]
        if column in (*LOSSES, *LOGGED) and OTHER_UNIT.search(title) and column not in file.named:
            raise TableError(
                f"{file.path}: the column {title!r} is not a loss in nats a token. Convert it or, if it is one, "
                f"say so with --column {shlex.quote(f'{column}={title}')}."
            )
        is_known = parser_of(column) or _is_our_results(file)
        if not is_known and (meant := likely_typo_of(column, absent, 0.92)):
            remedy = f"Did you mean {meant}? Use --column {shlex.quote(f'{meant}={title}')}."
            raise TableError(f"{file.path}: the column {title!r} is unknown. {remedy}")
    problems = []
    if missing := [name for name in REQUIRED if name not in file.columns]:
        options = " ".join(f"--label {name}=VALUE" for name in missing)
        problems.append(
            f"No column gives the {', '.join(missing)}. Give every row a value with {options}, "
            f"or name a column with --column {missing[0]}=THEIRS."
        )
    if not of_curves and len(absent) == len(LOSSES):
        problems.append(
            f"No column says which loss it holds. {AS_A_LOG} "
            f"If each row is a run, use --column {BEST}=THEIRS or --column {FINAL}=THEIRS."
        )
    # An earlier curves.csv has miniatures too, which must not be judged as the paper's runs.
    if of_curves and _is_our_curves(file) and "protocol" not in file.columns:
        problems.append(
            "None says whether its runs follow the paper's protocol. If an earlier release wrote it, "
            "run `yuriibench report` on its output folder. Otherwise use --label protocol=paper or modified."
        )
    if problems:
        raise TableError(" ".join([f"{file.path} has the columns ({', '.join(file.titles)}).", *problems]))


def _check_decimal_marks(file: CsvFile, rows: Mapping[int, Cells]) -> None:
    """`1,250` is 1.25 or 1250. It is read as its column expects, unless the table's other numbers contradict that."""
    numbers = [
        (line, column, cell)
        for line, row in rows.items()
        for column, cell in row.items()
        if parser_of(column) not in (None, str)
    ]
    fractions = (cell for _, column, cell in numbers if column not in COUNTS)
    decimals = {mark: cell for cell in fractions for mark in ",." if mark in cell}
    # A stray comma among points is far more common than the reverse, so commas are blamed first.
    for mark, other in (",.", ".,"):
        for line, column, cell in numbers:
            witness = decimals.get(mark if column in COUNTS else other)
            if witness and re.fullmatch(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}", cell):
                readings = f"{cell.replace(mark, '.')} or {cell.replace(mark, '')}"
                raise file.error(
                    line,
                    f"{column} {cell!r} may mean {readings}, as the table also has {witness!r}. "
                    "Use one decimal mark, and no mark between thousands.",
                )


def _check_last_row(file: CsvFile, rows: Mapping[int, Cells], is_baseline: bool, of_curves: bool) -> None:
    """Finds the cuts that leave a row with all its cells, or that leave something like a footnote."""
    last, ends_in_row = rows[max(rows)], max(rows) == len(file.lines)
    is_written = "recipe" in file.columns  # The harness writes every cell and line break.
    if file.ends_with_line_break:
        is_cut = is_baseline and is_written and len(last) < len(file.columns)
    elif is_baseline:
        # 2.9413 that is cut to 2.94 is still a number. Only a closing quote shows that a cell is whole.
        is_cut = is_written or not (ends_in_row and file.lines[-1].endswith('"'))
    else:
        explains_itself = of_curves or any(last.get(column) for column in (*LOSSES, "status", "state"))
        is_cut = ends_in_row and not explains_itself
    if is_cut:
        raise file.cut_off()


# From cells of text to runs.


def _parsed(file: CsvFile, line: int, row: Cells, own_names: tuple[str, ...]) -> Row:
    values: Values = {}
    implied = {}
    for column in file.columns:
        cell, parser = row.get(column, ""), parser_of(column)
        try:
            if UNDECODED in cell and _is_read(column):
                raise ValueError("has bytes that are not UTF-8. Save the file as CSV in UTF-8.")
            if column in REQUIRED:
                # A row with a recipe comes from the harness, which has checked its names. In such a row,
                # `owt` is a user's own data set and not an abbreviation.
                values[column] = name_in(column, cell, (cell,) if row.get("recipe") else own_names)
            elif cell and (parser in (None, str) or cell.casefold() not in NOT_GIVEN):
                values[column] = (parser or str)(cell)
        except ValueError as error:
            remedy = "" if column in file.labels else f" Or name another column: --column {column}=THEIRS."
            raise file.error(line, f"{column} {cell!r} {error}{remedy}") from error
        if cell.casefold() in YES_OR_NO and (meaning := YES_OR_NO_COLUMNS.get(normalise(column))):
            answer, target, value = meaning
            if YES_OR_NO[cell.casefold()] == answer:
                implied[target] = value
    # If any column says that the run did not finish, or that it teleported, that column wins.
    if values.get("state", "done") != "done":
        implied["status"] = values["state"]
    return Row(line, values | implied)


def _spell_alike(rows: Sequence[Row]) -> None:
    """A user's own name may be typed as `web` and as `WEB`. In the harness's rows, those would be two names."""
    first: dict[tuple[str, str], str] = {}
    for (_, values), column in product(rows, REQUIRED):
        if "recipe" not in values:
            values[column] = first.setdefault((column, values[column].casefold()), values[column])


def _by_run(file: CsvFile, rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Only the columns that name a run tell runs apart. Each run's rows are put in the order of their steps."""
    naming = [*REQUIRED, *(DEFAULTS.keys() - {"status"}), "recipe", *(["id"] if _is_our_curves(file) else [])]
    counters = [column for column in file.columns if setting_in(column) == "step"]
    runs: dict[tuple[object, ...], list[Row]] = {}
    for line, values in rows:
        steps = {setting_value(str(values[column])) for column in counters if column in values}
        if len(steps) == 1 and isinstance(step := steps.pop(), int):
            key = tuple(values.get(column, DEFAULTS.get(column)) for column in naming)
            runs.setdefault(key, []).append(Row(line, values | {"step": step}))
        elif values.keys() & LOGGED:
            raise file.error(
                line, f"no one step is given by {', '.join(counters)}. Use --column step=THEIRS."
            )
    if not any("val_loss" in row.values for row in rows):
        raise TableError(
            f"{file.path} has no row with a val_loss. Name its column with --column val_loss=THEIRS."
        )
    return (sorted(of_run, key=lambda row: row.values["step"]) for of_run in runs.values())


def _stated_settings(file: CsvFile, rows: Sequence[Row]) -> dict[str, list[Any]]:
    """Each setting's values in a run's rows."""
    given: dict[str, list[Any]] = {}
    for column in file.columns:
        if setting_in(column) and (parser_of(column) or not _is_our_results(file)):
            texts = (str(row.values.get(column, "")) for row in rows)
            given[column] = [setting_value(text) for text in texts if text.casefold() not in NOT_GIVEN]
    return {column: values for column, values in given.items() if values}


def _last_number(given: Mapping[str, list[Any]], setting: str) -> float | None:
    numbers = (values[-1] for column, values in given.items() if setting_in(column) == setting)
    return next((number for number in numbers if not isinstance(number, str)), None)


def _curve(file: CsvFile, rows: Sequence[Row]) -> dict[int, dict[str, float]]:
    """The losses at each step. One that is not finite becomes infinity, because in a DataFrame nan is no value."""
    curve: dict[int, dict[str, float]] = {}
    for line, values in rows:
        for column in values.keys() & LOGGED:
            loss = values[column] if math.isfinite(values[column]) else math.inf
            losses = curve.setdefault(values["step"], {})
            if column == "val_loss" and losses.get(column, loss) != loss:
                problem = f"{values['rule']} has a second loss at step {values['step']}."
                raise file.error(line, f"{problem} {TELL_APART}")
            losses[column] = max(loss, losses.get(column, loss))
    empty = [row for row in rows if row.values["step"] > 0 and row.values["step"] not in curve]
    if curve and empty and empty[0].values["step"] > max(curve) and "status" not in file.columns:
        raise file.error(
            empty[0].line,
            "the losses stop here, but the steps go on. pandas writes nan as an empty cell, so say what became of "
            "the run with --label status=diverged, status=running or status=done.",
        )
    return curve


def _outcome(last_row: Values, curve: Mapping[int, Mapping[str, float]], steps: float | None) -> Values:
    """How far a curve's run has come and, if it is whole, its best and final losses."""
    last, status = max(curve, default=0), last_row.get("status", last_row.get("state"))
    if not steps:
        steps = protocol(last_row["dataset"], SIZES[0]).get("train.steps", math.inf)
        if status == "done" and last < (1 - END) * steps:
            steps = last
    found: Values = dict.fromkeys((*LOSSES, "best_step")) | {"status": status or "done", "step": last}
    validations = {step: losses["val_loss"] for step, losses in curve.items() if "val_loss" in losses}
    if last < (1 - END) * steps or not validations:
        return found | {"status": "running" if found["status"] == "done" else status}
    if max(validations) >= (1 - END) * steps:
        found[FINAL] = validations[max(validations)]
    if all(later - step <= WIDEST_GAP * steps for step, later in pairwise([0, *validations, last])):
        found["best_step"], found[BEST] = min(validations.items(), key=itemgetter(1))
    return found | {"step": max(last, steps)}


def _status(rows: Sequence[Row], record: Values, given: Mapping[str, list[Any]]) -> str:
    # A typed `nan` means a diverged run and an empty cell means no result. Later both are NaN.
    losses = [record[loss] for loss in LOSSES if record.get(loss) is not None]
    if not all(map(math.isfinite, [*losses, *(row.values.get(loss, 0) for row in rows for loss in LOGGED)])):
        return "diverged"
    if record["status"] != "done":
        return str(record["status"])
    step, steps = _last_number(given, "step"), _last_number(given, "train.steps")
    if step is not None and steps is not None and step < steps - 1:
        return "interrupted"
    if losses:
        return "done"
    return "diverged" if len(rows) == 1 and "status" in rows[0].values else "unreported"


def _check_unread_losses(file: CsvFile, rows: Sequence[Row]) -> None:
    """The training loss may be in a column such as `loss`, which we do not read unless we are told to."""
    if "train_loss" in (*file.named, *file.labels) or _is_our_results(file):
        return
    unread = (column for column in file.places if "loss" in column.casefold() and not parser_of(column))
    for column, (line, values) in product(unread, rows):
        if re.fullmatch(r"[+-]?(nan|inf(inity)?)", values.get(column, ""), re.IGNORECASE):
            option = shlex.quote(f"train_loss={file.titles[file.places[column]]}")
            remedy = f"Name the training loss, as with --column {option}, or use --label train_loss=none."
            raise file.error(line, f"{column} is not finite. {remedy}")


def _departures(record: Values, given: Mapping[str, list[Any]]) -> str:
    """Why the run's own columns contradict the paper's protocol. It is empty if they do not."""
    finished = record["status"] not in (*UNFINISHED, "diverged")
    found = departures(record["dataset"], record["size"], given, finished)
    stated = record.get("deviations", "")
    return ", ".join(found if stated.casefold() in NOT_GIVEN else [*found, stated])


def _drop_superseded(file: CsvFile, records: dict[int, Values]) -> Iterator[str]:
    """A tracker lists every attempt at a run, so an unfinished row gives way to another row of the same run."""
    kept: dict[Sequence[object], int] = {}
    # The rows of a log differ in their step, which must not make them versions of one rule.
    may_be_a_log = "val_loss" in file.columns and "state" not in file.columns
    for line in sorted(records, key=lambda line: records[line]["status"] in UNFINISHED):
        run = Run.from_row(records[line])
        earlier = kept.setdefault((run.key, *(() if may_be_a_log else run.arm_digest)), line)
        if earlier == line:
            continue
        if run.status not in UNFINISHED:
            raise file.error(line, f"the same run as row {earlier}. {TELL_APART} {AS_A_LOG}")
        del records[line]
        yield f"{file.path}, row {line}: left out, as it did not finish and row {earlier} is the same run."


def _runs_table(file: CsvFile, records: Mapping[int, Values]) -> pd.DataFrame:
    """A column that we have no parser for keeps its text."""
    runs = pd.DataFrame(list(records.values()))
    runs = runs.reindex(columns=[name for name in dict.fromkeys([*file.columns, *runs]) if name != "state"])
    for name in file.columns:
        if parser_of(name) in (None, str):
            texts = runs[name].astype(object).fillna("")
            runs[name] = texts if parser_of(name) else _numbers_if_all_are(texts)
    return runs


def _numbers_if_all_are(texts: "pd.Series[str]") -> "pd.Series[Any]":
    """Converts an unknown column to numbers, but only if writing them gives the same text, unlike `007`."""
    try:
        numbers = {cell: int(cell) if cell.isdecimal() else float(cell) for cell in texts if cell}
    except ValueError:
        return texts
    return texts.map(numbers) if all(str(number) == cell for cell, number in numbers.items()) else texts


def _is_read(column: str) -> bool:
    return bool(parser_of(column) or setting_in(column) or normalise(column) in YES_OR_NO_COLUMNS)


def _warnings(
    file: CsvFile, rows: Sequence[Row], modified: Mapping[int, str], any_judged: bool
) -> Iterator[str]:
    if modified:
        which = f"{'row' if len(modified) == 1 else 'rows'} {join_distinct(map(str, modified))}"
        reasons = join_distinct(modified.values(), "; ")
        yield f"{file.path}, {which}: not judged by the paper's numbers, because of {reasons}."
    ignored = [f"column {number} (it has no name)" for number in sorted(file.unnamed)]
    for column in () if _is_our_results(file) else file.columns:
        answers = (str(row.values.get(column, "")).casefold() for row in rows)
        # A column called `finished` may hold dates instead.
        is_yes_or_no = normalise(column) in YES_OR_NO_COLUMNS
        if not _is_read(column) or (is_yes_or_no and set(answers) - {*YES_OR_NO, *NOT_GIVEN}):
            ignored.append(column)
        if setting_in(column) == "lr" and any_judged:
            yield (
                f"{file.path}: {column} does not say which optimiser it is for, so it only had to be at most the "
                "paper's highest learning rate. Name it muon_lr or adamw_lr with --column to have it compared."
            )
    if ignored:
        yield f"{file.path}: these columns were ignored, and change no verdict: {', '.join(ignored)}."
