#!/usr/bin/env bash
# Runs a job's srun command, and decides whether the job is requeued.
#   supervise.sh FOLDER RETRIES STALL_SECONDS WARNING_SECONDS srun ...
# It runs in the batch script, outside any container, so the task never needs SLURM's commands.
# It talks to the ranks through notes in $JOB_NOTES: see job.py and rank.py.
set -u
history=$1/notes/${SLURM_ARRAY_TASK_ID:-0} retries=$2 stall_seconds=$3 warning_seconds=$4
shift 4
# The plain id of an array's last task is that of the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
mkdir -p "$history" && JOB_NOTES=$(mktemp -d "$history/attempt-XXXXXX") || exit 1
export JOB_NOTES

noted() { compgen -G "$1" >/dev/null; }
say() { echo "supervisor: $*" >&2; }
give_up() { say "$*"; echo "$*" >"$history/failure"; exit 1; }
# Adds a line to a tally, and succeeds while retries are left.
may_retry() { date >>"$history/$1"; (($(wc -l <"$history/$1") <= retries)); }

# A controller that is busy, as when many jobs reach their limit together, has not said no.
patiently() {
  local pause
  for pause in 1 2 4 8 16; do "$@" && return; sleep "$pause"; done
  "$@"
}

leave_if_ended() {
  local state
  state=$(patiently squeue -h -j "$job" -o %T) || give_up "squeue does not answer"
  [[ $state == RUNNING ]] || exit 0
}

requeue() {
  leave_if_ended # requeueing a cancelled job would revive it
  trap '' TERM   # requeueing ends this script too, and it may have more to do
  patiently scontrol requeue "$job" || give_up "$1, and SLURM refused to requeue the job"
  say "$1: requeued"
}

# Prints these nodes with those excluded so far, but only if the job could run without them all.
nodes_to_avoid() {
  local earlier bad working
  earlier=$(scontrol show job "$job" | grep -oP 'ExcNodeList=\K[^ (]+')
  bad=$(scontrol show hostnames "$SLURM_JOB_NODELIST${earlier:+,$earlier}" | sort -u)
  working=$(sinfo -h -N -t idle,mixed,allocated,completing -p "$SLURM_JOB_PARTITION" -o %N | sort -u)
  (($(grep -cvxF "$bad" <<<"$working") >= SLURM_JOB_NUM_NODES)) || return
  bad=${bad//$'\n'/,}
  scontrol write batch_script "$job" - | grep -v '^#SBATCH --dependency' |
    sbatch --test-only --exclude="$bad" &>/dev/null && echo "$bad"
}

deadline=
trap ': >"$JOB_NOTES/stop"; deadline=$((SECONDS + warning_seconds * 9 / 10))' USR2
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
    echo "$stall_seconds" >>"$history/stalls"
  elif [[ $deadline ]] && ((SECONDS > deadline)); then
    # A job that runs into its limit is never requeued, so the last checkpoint will have to do.
    stalled="no checkpoint within warning_seconds" && : >"$JOB_NOTES/paused"
  fi
  [[ $stalled ]] && { say "$stalled"; scancel --signal=KILL "$job.0"; break; }
done
status=1
[[ $stalled ]] || { wait "$step"; status=$?; }

cd "$JOB_NOTES" || exit 1
noted progress && rm -f "$history/fruitless"
if noted terminated; then
  # Leaving during a preemption's grace time would count as a failure, and SLURM would not requeue.
  trap - TERM
  for _ in {1..900}; do
    leave_if_ended
    sleep 4
  done
  requeue "a SIGTERM came, but not from SLURM"
elif noted 'error.*'; then
  give_up "$(cat error.* | head -n 1)"
elif noted paused; then
  noted progress || may_retry fruitless || give_up "the time limit keeps coming before a checkpoint: raise time_limit or warning_seconds"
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
  avoided=$(nodes_to_avoid)
  requeue "$cause"
  [[ $avoided ]] && scontrol update JobId="$job" ExcNodeList="$avoided"
fi
exit 0
