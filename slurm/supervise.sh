#!/usr/bin/env bash
# Runs a job's srun command, and decides whether the job is requeued.
#   supervise.sh FOLDER RETRIES STALL_SECONDS WARNING_SECONDS srun ...
# It runs in the batch script, outside any container, so the task never needs SLURM's commands.
# It talks to the ranks through small files in $JOB_NOTES, which docs/formats.md lists.
set -u
history=$1/notes/${SLURM_ARRAY_TASK_ID:-0} retries=$2 stall_seconds=$3 warning_seconds=$4
shift 4
# The last task of an array shares its plain id with the whole array, so name it as ARRAY_INDEX.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
mkdir -p "$history" && JOB_NOTES=$(mktemp -d "$history/attempt-XXXXXX") || exit 1
export JOB_NOTES

noted() { compgen -G "$1" >/dev/null; }
say() { echo "supervisor: $*" >&2; }
give_up() { say "$*"; echo "$*" >"$history/failure"; exit 1; }
# Counts one more retry of the given kind, and succeeds unless that is one too many.
may_retry() { date >>"$history/$1"; (($(wc -l <"$history/$1") <= retries)); }

# Retries a SLURM command. The controller can be too busy to answer when many jobs reach their limit together.
with_retries() {
  local pause
  for pause in 1 2 4 8 16; do "$@" && return; sleep "$pause"; done
  "$@"
}

exit_unless_running() {
  local state
  state=$(with_retries squeue -h -j "$job" -o %T) || give_up "squeue does not answer"
  [[ $state == RUNNING ]] || exit 0
}

requeue() {
  exit_unless_running # requeueing a cancelled job would revive it
  trap '' TERM   # requeueing sends this script SIGTERM, but it may still have nodes to exclude
  with_retries scontrol requeue "$job" || give_up "$1, and SLURM refused to requeue the job"
  say "$1: requeued"
}

# Prints the job's nodes and those excluded earlier, but only if the job could run without all of them.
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

# Runs a SLURM command that the task has asked for: see commands.py.
run_requested_command() {
  exit_unless_running # a cancelled job must not queue more jobs
  mv "$JOB_NOTES/command" "$JOB_NOTES/command.sh"
  bash "$JOB_NOTES/command.sh" <"$JOB_NOTES/command.in" >"$JOB_NOTES/command.out" 2>"$JOB_NOTES/command.err"
  echo $? >"$JOB_NOTES/command.status"
}

deadline=
trap ': >"$JOB_NOTES/stop"; deadline=$((SECONDS + warning_seconds * 9 / 10))' USR2
# When SLURM ends the job, this script stays alive, so that the ranks have time to save.
trap ': >"$JOB_NOTES/terminated"' TERM
"$@" &
step=$!

stalled= beat= last_change=$SECONDS
while kill -0 "$step" 2>/dev/null; do
  sleep 0.5
  [[ -e $JOB_NOTES/command ]] && run_requested_command
  now=$(stat -c %y "$JOB_NOTES/beat" 2>/dev/null)
  [[ $now == "$beat" ]] || beat=$now last_change=$SECONDS
  if ((stall_seconds > 0 && SECONDS - last_change > stall_seconds)); then
    stalled="no progress for $stall_seconds s"
    echo "$stall_seconds" >>"$history/stalls"
  elif [[ $deadline ]] && ((SECONDS > deadline)); then
    # SLURM never requeues a job that reaches its limit, so end it now and resume from the last checkpoint.
    stalled="no checkpoint within warning_seconds" && : >"$JOB_NOTES/paused"
  fi
  [[ $stalled ]] && { say "$stalled"; scancel --signal=KILL "$job.0"; break; }
done
status=1
[[ $stalled ]] || { wait "$step"; status=$?; }

cd "$JOB_NOTES" || exit 1
noted progress && rm -f "$history/attempts-without-progress"
if noted terminated; then
  # Wait to be killed. A job that exits during a preemption's grace time has failed, and is not requeued.
  trap - TERM
  for _ in {1..900}; do
    exit_unless_running
    sleep 4
  done
  requeue "the job got a SIGTERM that was not from SLURM"
elif noted 'error.*'; then
  give_up "$(cat error.* | head -n 1)"
elif noted paused; then
  noted progress || may_retry attempts-without-progress ||
    give_up "the job keeps reaching its time limit before it saves a checkpoint: raise time_limit or warning_seconds"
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
