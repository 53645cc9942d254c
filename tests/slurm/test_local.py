"""The local executor by itself, with callables that know nothing of training."""

import os
import signal
import time
from functools import partial

import pytest

from slurm.executor import Outcome, Task, TaskKey
from slurm.local import InProcessExecutor, LocalExecutor, Slot
from tests.tiny import ROOT


def shout(job, text):
    print(text, job.cpus)


def show(job, file):
    print(file.read_text(), end="")


def fail(job):
    raise ValueError("two\nlines")


def crash(job):
    signal.raise_signal(signal.SIGKILL)


def wait_for_a_stop(job, started):
    started.touch()
    while True:
        job.stop_if_requested()
        time.sleep(0.01)


def key(name):
    return TaskKey("test", name)


def task(name, call, **dependencies):
    return Task(key(name), call, ROOT, **{kind: (key(other),) for kind, other in dependencies.items()})


def local(folder, slots=1, **more):
    return LocalExecutor(lambda: [Slot(cpus=3)] * slots, lambda key: folder / key.name, **more)


def run(executor, tasks, **more):
    return {key.name: ended for key, ended in executor.run(lambda _: tasks, **more).items()}


def test_a_failure_or_a_crash_spares_the_other_tasks(tmp_path):
    calls = {"a": partial(shout, text="first"), "b": fail, "c": crash, "d": partial(shout, text="last")}
    died = "its process died with status -9 (perhaps the machine ran out of memory)"
    assert run(local(tmp_path), [task(name, call) for name, call in calls.items()]) == {
        "a": Outcome("finished", "", tmp_path / "a"),
        "b": Outcome("failed", "two lines", tmp_path / "b"),
        "c": Outcome("failed", died, tmp_path / "c"),
        "d": Outcome("finished", "", tmp_path / "d"),
    }
    assert [(tmp_path / name).read_text() for name in "ad"] == ["first 3\n", "last 3\n"]


def test_a_failure_blocks_the_tasks_that_need_it_but_not_those_after_it(tmp_path):
    reads_the_log = partial(show, file=tmp_path / "a")
    tasks = [task("a", fail), task("b", crash, needs="a"), task("c", reads_the_log, after="a")]
    outcomes = run(local(tmp_path, slots=3), tasks)
    assert [outcomes[name].kind for name in "abc"] == ["failed", "interrupted", "finished"]
    assert "ValueError" in (tmp_path / "c").read_text()


def test_a_task_that_another_process_has_taken_waits_while_the_others_run(tmp_path):
    executor = local(tmp_path, is_taken=lambda key: key.name == "a" and not (tmp_path / "b").exists())
    run(executor, [task("a", partial(show, file=tmp_path / "b")), task("b", partial(shout, text="first"))])
    assert (tmp_path / "a").read_text() == "first 3\n"


def test_ctrl_c_lets_running_tasks_stop_and_starts_no_more(tmp_path):
    started, pressed, executor = tmp_path / "started", [], local(tmp_path)

    def press_once():
        if started.exists() and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(
            executor, [task("a", partial(wait_for_a_stop, started=started)), task("b", fail)], tick=press_once
        )
    assert executor.outcomes == {
        key("a"): Outcome("interrupted", "", tmp_path / "a"),
        key("b"): Outcome("interrupted"),
    }


def wait_for(job, file):
    while not file.exists():
        time.sleep(0.01)


def show_process(job):
    print(os.getpid())


def test_an_empty_slot_gets_the_plans_next_task_while_others_run_and_keeps_its_worker(tmp_path):
    def plan(outcome_of):
        tasks = [task("slow", partial(wait_for, file=tmp_path / "b")), task("a", show_process)]
        return tasks + [task("b", show_process)] * (outcome_of(key("a")) not in (None, Outcome("live")))

    outcomes = local(tmp_path, slots=2).run(plan)
    assert [outcome.kind for outcome in outcomes.values()] == ["finished"] * 3
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()


def test_an_error_of_the_plan_lets_running_tasks_save(tmp_path):
    started, executor = tmp_path / "started", local(tmp_path, slots=2)

    def plan(outcome_of):
        if outcome_of(key("b")) not in (None, Outcome("live")):
            raise ValueError("refused")
        return [
            task("a", partial(wait_for_a_stop, started=started)),
            task("b", partial(wait_for, file=started)),
        ]

    with pytest.raises(ValueError, match="refused"):
        executor.run(plan)
    assert executor.outcomes[key("a")] == Outcome("interrupted", "", tmp_path / "a")


def save_slowly(job, started):
    started.touch()
    while not job.stop_requested:
        time.sleep(0.01)
    time.sleep(1)
    started.write_text("saved")


def test_a_display_that_keeps_failing_lets_running_tasks_save(tmp_path):
    started = tmp_path / "started"

    def tick():
        if started.exists():
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        run(local(tmp_path), [task("a", partial(save_slowly, started=started))], tick=tick)
    assert started.read_text() == "saved"


def growing_plan(outcome_of):
    """Each task is wanted only once the one before it has finished."""
    calls = {"a": partial(shout, text="first"), "b": partial(shout, text="second"), "c": fail, "d": crash}
    name = next(name for name in calls if getattr(outcome_of(key(name)), "kind", None) != "finished")
    return [task(name, calls[name])]


@pytest.mark.parametrize("in_process", [False, True])
def test_a_plan_may_grow_with_its_results(in_process, tmp_path):
    outcomes = (InProcessExecutor() if in_process else local(tmp_path)).run(growing_plan)
    assert [outcome.kind for outcome in outcomes.values()] == ["finished", "finished", "failed"]
