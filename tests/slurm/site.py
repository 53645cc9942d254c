"""Makes the local SLURM behave like a real site, through wrappers that stand first on the PATH."""

import shlex
import shutil
from pathlib import Path

# An sbatch wrapper gets the script as $script, and queues it with `submit [OPTION...]`.
SBATCH = """
script=$(cat) options=("$@")
submit() { "$real" "$@" "${options[@]}" <<<"$script"; }
[[ " $* " == *" --test-only "* ]] && dry_run=1
"""


def wrap(folder: Path, name: str, body: str) -> None:
    """The body finds the real command in $real, and a folder for its own files in $site."""
    folder.mkdir(exist_ok=True)
    real = shutil.which(name, path="/usr/local/bin:/usr/bin:/bin")
    head = f"#!/bin/bash\nreal={real} site={shlex.quote(str(folder))}\n"
    (folder / name).write_text(f"{head}{SBATCH * (name == 'sbatch')}{body}\n")
    (folder / name).chmod(0o755)


def limit_submissions(folder: Path, limit: int) -> None:
    """The local SLURM has no accounting, so this stands in for MaxSubmitJobs. Jobs on `urgent` are other people's."""
    body = f"""
exec 9>"$site/lock"; flock 9
last=$(grep -oP '^#SBATCH --array=0-\\K\\d+' <<<"$script")
queued=$(/usr/bin/squeue -h --array -t PD,R,S -o %P | grep -cv urgent)
if ((queued + ${{last:-0}} + 1 > {limit})); then
  echo refused >>"$site/calls"
  echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
  echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2
  exit 1
fi
submit"""
    wrap(folder, "sbatch", body)
