#!/usr/bin/env bash
# Runs a job's srun command, and decides whether the job is requeued.
#   supervise.sh FOLDER RETRIES STALL_SECONDS srun ...
# It runs in the batch script, outside any container, so the task never needs SLURM's commands.
# It talks to the ranks through notes in $JOB_NOTES: see job.py and rank.py.
set -u
history=$1/notes/${SLURM_ARRAY_TASK_ID:-0} retries=$2 stall_seconds=$3
shift 3
job=$SLURM_JOB_ID
mkdir -p "$history" && JOB_NOTES=$(mktemp -d "$history/attempt-XXXXXX") || exit 1
export JOB_NOTES

noted() { compgen -G "$1" >/dev/null; }
say() { echo "supervisor: $*" >&2; }
give_up() { say "$*"; echo "$*" >"$history/failure"; exit 1; }
# Adds a line to a tally, and succeeds while retries are left.
may_retry() { date >>"$history/$1"; (($(wc -l <"$history/$1") <= retries)); }

requeue() {
  # Requeueing a cancelled job would revive it.
  [[ $(squeue -h -j "$job" -o %T) == RUNNING ]] || exit 0
  trap '' TERM # requeueing ends this script too, and it may have more to do
  scontrol requeue "$job" || give_up "$1, and SLURM refused to requeue the job"
  say "$1: requeued"
}

# Only while enough nodes are left: otherwise the job would wait for ever.
avoid_these_nodes() {
  local bad left
  bad=$(scontrol show hostnames "$SLURM_JOB_NODELIST${excluded:+,$excluded}" | sort -u)
  left=$(sinfo -h -N -t idle,mixed,allocated,completing -p "$SLURM_JOB_PARTITION" -o %N | sort -u | grep -cvxF "$bad")
  ((left >= SLURM_JOB_NUM_NODES)) && scontrol update JobId="$job" ExcNodeList="${bad//$'\n'/,}"
}

trap ': >"$JOB_NOTES/stop"' USR2
# When SLURM ends the job, the ranks still need their seconds to save.
trap ': >"$JOB_NOTES/terminated"' TERM
"$@" &
step=$!

stalled= beat= last_change=$SECONDS
while kill -0 "$step" 2>/dev/null; do
  sleep 0.5
  now=$(stat -c %y "$JOB_NOTES/beat" 2>/dev/null)
  [[ $now == "$beat" ]] || beat=$now last_change=$SECONDS
  if ((stall_seconds > 0 && SECONDS - last_change > stall_seconds)); then
    stalled="no progress for $stall_seconds s"
    scancel --signal=KILL "$job.0"
    break
  fi
done
status=1
[[ $stalled ]] || { wait "$step"; status=$?; }

cd "$JOB_NOTES" || exit 1
noted progress && rm -f "$history/fruitless"
if noted terminated; then
  # Leaving during a preemption's grace time would count as a failure, and SLURM would not requeue.
  trap - TERM
  for _ in {1..900}; do
    [[ $(squeue -h -j "$job" -o %T) == RUNNING ]] || exit 0
    sleep 4
  done
  requeue "a SIGTERM came, but not from SLURM"
elif noted 'error.*'; then
  give_up "$(cat error.* | head -n 1)"
elif noted paused; then
  noted progress || may_retry fruitless || give_up "the time limit keeps coming before any progress: raise it"
  requeue "the time limit is near"
elif ((status == 0)); then
  exit 0
elif tail -n 20 "/proc/$$/fd/1" 2>/dev/null | grep -qiE 'oom.kill|exceeded.* memory limit'; then
  give_up "the job ran out of memory: raise the profile's memory_gb"
elif ! noted started && [[ ! $stalled ]] && ((status < 128)); then
  give_up "the job's Python did not start"
else
  cause="${stalled:-$(cat fault.* 2>/dev/null | head -n 1)}"
  cause="${cause:-a rank died with status $status} on $SLURM_JOB_NODELIST"
  may_retry faults || give_up "$cause, and all $retries retries are used"
  excluded=$(scontrol show job "$job" | grep -oP 'ExcNodeList=\K[^ (]+')
  requeue "$cause"
  avoid_these_nodes
fi
exit 0
