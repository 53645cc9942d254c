"""Reads a site's configuration, and says which keys of a profile it calls for."""

import getpass
import re
from collections.abc import Iterator
from contextlib import suppress

from slurm import commands
from slurm.profile import Resources

# A preempted job needs about this long to queue its successor.
SHORTEST_KILL_WAIT_SECONDS = 15


def advice(asked: Resources) -> list[str]:
    """One sentence for each thing that the site's configuration shows and the request does not allow for."""
    cluster = asked.cluster.partition(",")[0]
    partitions, associations = _partitions(asked, cluster), _associations(asked, cluster)
    job_qos = {asked.qos or default for _, default in associations} | {asked.qos}
    qos_rows = [row for row in _accounting("qos", "format=Name,MaxSubmitPU,PreemptMode") if len(row) == 3]
    # A partition's own QOS limits its jobs too, but does not decide how they are preempted.
    limiting = job_qos | {partition.get("QoS") for partition in partitions}
    limits = [limit for limit, _ in associations] + [limit for name, limit, _ in qos_rows if name in limiting]
    qos_modes = [mode.upper() for name, _, mode in qos_rows if name in job_qos and mode != "cluster"]
    found = [*_on_limits(asked, limits)]
    for partition in partitions:
        settings = commands.configuration(cluster) | partition
        if qos_modes and settings.get("PreemptType") == "preempt/qos":
            settings["PreemptMode"] = ",".join(qos_modes)
        found += [*_on_whole_nodes(asked, cluster, settings), *_on_preemption(asked, settings)]
    return list(dict.fromkeys(found))


def _output_of(*command: str) -> str:
    """Sites hide parts of their configuration, and some have no accounting."""
    with suppress(commands.SlurmError):
        return commands.run(*command)
    return ""


def _accounting(*query: str) -> list[list[str]]:
    return [line.split("|") for line in _output_of("sacctmgr", "-n", "-P", "show", *query).splitlines()]


def _associations(asked: Resources, cluster: str) -> list[list[str]]:
    """The submit limit and the default QOS of each account that the user may submit under."""
    where = [f"user={getpass.getuser()}", f"cluster={cluster or commands.own_cluster()}"]
    where += [f"account={asked.account}"] if asked.account else []
    return [row for row in _accounting("assoc", *where, "format=MaxSubmit,DefaultQOS") if len(row) == 2]


def _partitions(asked: Resources, cluster: str) -> list[dict[str, str]]:
    lines = _output_of("scontrol", *commands.on(cluster), "--oneliner", "show", "partition").splitlines()
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    if asked.partition:
        return [one for one in partitions if one.get("PartitionName") in ",".join(asked.partition).split(",")]
    return [one for one in partitions if one.get("Default") == "YES"]


def _on_whole_nodes(asked: Resources, cluster: str, settings: dict[str, str]) -> Iterator[str]:
    is_exclusive = (
        settings.get("OverSubscribe") == "EXCLUSIVE"
        or settings.get("Exclusive") in ("NODE", "TOPO")  # This is how SLURM 26.05 says it.
        or settings.get("ExclusiveTopo") == "YES"
        or settings.get("SelectType") == "select/linear"
        or "exclusive" in asked.sbatch_options
    )
    if not (is_exclusive and asked.gpus):
        return
    name = settings["PartitionName"]
    kinds = _output_of("sinfo", *commands.on(cluster), "-h", "-p", name, "-o", "%G")
    gpus = max(map(int, re.findall(r"gpu(?::[^:,(\s]+)?:(\d+)", kinds)), default=0)
    if gpus > asked.job_gpus:
        yield f"jobs on {name} get whole nodes of {gpus} GPUs: set node_gpus = {gpus}, so that runs share them"


def _on_preemption(asked: Resources, settings: dict[str, str]) -> Iterator[str]:
    name, mode = settings["PartitionName"], settings.get("PreemptMode", "OFF")
    if asked.requeue and settings.get("JobRequeue") == "0":
        yield "the site does not requeue jobs by default: if it forbids that, set requeue = false"
    kill_wait = int(settings.get("KillWait", "30").split()[0])
    needs_new_job = "CANCEL" in mode or ("REQUEUE" in mode and not asked.requeue)
    if needs_new_job and kill_wait < SHORTEST_KILL_WAIT_SECONDS:
        yield (
            f"preemption on {name} ends a job for good within {kill_wait} s, which may be too soon for it to "
            "queue its successor: keep `reproduce` waiting, or set partition to another one"
        )


def _on_limits(asked: Resources, limits: list[str]) -> Iterator[str]:
    limit = min((int(limit) for limit in limits if limit.isdigit()), default=None)
    if limit is not None and (asked.submit_limit is None or asked.submit_limit > limit):
        yield f"you may have {limit} jobs in the queue: set submit_limit = {limit}"
