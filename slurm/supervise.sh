#!/usr/bin/env bash
# Runs a job's tasks with srun, watches them, and decides what becomes of each: it has ended, or it runs again.
#   supervise.sh NAME=VALUE... -- srun ... FOLDER
# It runs in the batch script, outside any container, so a task never needs SLURM's commands.
# It talks to the ranks and to later commands through small files.
set -u
# script.py gives these values. submitit's command ends with its folder, which each attempt replaces by its own.
declare per_job retries stall_seconds warning_seconds may_requeue task_gpus billed_gpus idle_prefix reconcile
while [[ $1 != -- ]]; do declare "$1"; shift; done
launch=("${@:2:$#-2}") folder=${!#}
# The last job of an array shares its plain id with the whole array, so name it as ARRAY_INDEX.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
job_log=$folder/${job}_0_log.out
# These are indexed by task. `again` holds the reason why a task has to run once more.
declare -a step=() notes=() log=() beat=() quiet=() again=() restarted=()
status=0 faulty= deadline= terms=0 terms_seen=0 was_resumed=

noted() { compgen -G "$1" >/dev/null; }
say() { echo "supervisor: $2" >>"${log[$1]}"; }
end() { : >"$folder/notes/$1/ended"; }
give_up() { say "$1" "$2"; echo "$2" >"$folder/notes/$1/failure"; end "$1"; status=1; }
# Counts one more retry of the given kind, and succeeds unless that is one too many.
may_retry() { date >>"$folder/notes/$1/$2"; (($(wc -l <"$folder/notes/$1/$2") <= retries)); }

# Retries a SLURM command. The controller can be too busy to answer when many jobs reach their limit together.
with_retries() {
  local pause
  for pause in 1 2 4 8 16; do "$@" && return; sleep "$pause"; done
  "$@"
}

# Fails once SLURM has begun to end or requeue this job. It also sets `restarts`, and `preempted` to a time if
# the job is being preempted. If squeue does not answer, the job counts as running unless it has had a SIGTERM.
is_running() {
  read -r state restarts preempted < <(
    with_retries squeue -h -t all -j "$job" -O State:30,RestartCnt:10,PreemptTime:30
  ) || { restarts=0 preempted=; ((terms == 0)); return; }
  [[ $state == RUNNING ]]
}

# Succeeds if the site has ended this job, and not the user.
was_ended_by_site() { grep '\*\*\* JOB ' "$job_log" | tail -n 1 | grep -qE 'DUE TO (PREEMPTION|NODE FAILURE)'; }

# Prints a stored script as sbatch needs it, with the hidden values that this job has: see secrets.py.
reveal() {
  local script name exports= marker='# The script that sbatch gets exports the hidden values here.'
  script=$(<"$1")
  for name in "${!JOB_HIDDEN_@}"; do
    script=${script//"@$name@"/"${!name}"}
    exports+=$(printf 'export %s=%q; ' "$name" "${!name}")
  done
  script=${script/"$marker"/"$exports"}
  printf '%s\n' "$script"
}

# Runs a SLURM command that Python has asked for in the given folder: see commands.py.
run_requested_command() {
  local result
  mv "$1/command" "$1/command.sh"
  # The reply must come before Python stops waiting, or it would be taken for that of the next command.
  reveal "$1/command.in" | timeout 100 bash "$1/command.sh" >"$1/command.out" 2>"$1/command.err"
  result=$?
  ((result == 124)) && echo "the command timed out" >>"$1/command.err"
  echo "$result" >"$1/command.status"
}

# Prints the GPUs of a task that shares its job, if SLURM does not count GPUs here and so cannot share them out.
gpus_of() {
  local IFS=, all
  ((per_job > 1)) && [[ ! ${SLURM_JOB_GPUS:-} ]] || return
  read -ra all <<<"${CUDA_VISIBLE_DEVICES:-$(seq -s , 0 $((billed_gpus - 1)))}"
  echo "${all[*]:$1 % per_job * task_gpus:task_gpus}"
}

start() {
  local i=$1
  notes[i]=$(mktemp -d "$folder/notes/$i/attempt-XXXXXX") || exit 1
  # submitit looks for the task under the job's id, which nobody knew when the task was written.
  cp "$folder/task-$i.pkl" "${notes[i]}/${job}_submitted.pkl" || exit 1
  JOB_NOTES=${notes[i]} JOB_GPUS=$(gpus_of "$i") "${launch[@]}" "${notes[i]}" >>"${log[i]}" 2>&1 &
  step[i]=$! beat[i]= quiet[i]=0
}

# Kills a task's ranks without waiting for them, as their node may be gone.
kill_step() {
  say "$1" "$2"
  if [[ -s ${notes[$1]}/step ]]; then scancel --signal=KILL "$job.$(<"${notes[$1]}/step")"; else kill "${step[$1]}"; fi
}

# Decides what becomes of a task, from srun's exit status, or from the reason why the task was killed.
conclude() {
  local i=$1 exit_status=$2 stall=${3:-} here=${notes[$1]} cause
  unset "step[i]"
  noted "$here/progress" && rm -f "$folder/notes/$i/attempts-without-progress"
  if noted "$here/terminated"; then
    again[i]="the job got a SIGTERM"
  elif noted "$here/error.*"; then
    give_up "$i" "$(cat "$here"/error.* | head -n 1)"
  elif noted "$here/paused"; then
    if noted "$here/progress" || may_retry "$i" attempts-without-progress; then
      again[i]="the time limit is near"
    else
      give_up "$i" "the job keeps reaching its time limit before it saves a checkpoint: raise time_limit or warning_seconds"
    fi
  elif ((exit_status == 0)); then
    : >"$here/finished"
    end "$i"
  elif ! is_running || [[ $preempted == [0-9]* ]]; then
    again[i]="SLURM ended the job"
  elif tail -n 20 "${log[i]}" | grep -qiE 'oom.kill|exceeded.* memory limit'; then
    give_up "$i" "the job ran out of memory: raise the profile's memory_gb"
  elif ! noted "$here/started" && [[ ! $stall ]] && ((exit_status < 128)) &&
    ! tail -n 5 "${log[i]}" | grep -q 'srun: .*timed out'; then
    give_up "$i" "the job's Python did not start"
  else
    cause="${stall:-$(cat "$here"/fault.* 2>/dev/null | head -n 1)}"
    cause="${cause:-a rank died with status $exit_status} on $SLURM_JOB_NODELIST"
    if ! may_retry "$i" faults; then
      give_up "$i" "$cause, and all $retries retries are used"
    elif ((${#step[@]})) && [[ ! $deadline && ! ${restarted[i]:-} ]]; then
      # The job's other tasks may go on for hours, so try once here. A second fault waits for other nodes.
      say "$i" "$cause: restarted"
      restarted[i]=1
      start "$i"
    else
      again[i]=$cause faulty=1
    fi
  fi
}

watch_task() {
  local i=$1 seconds=$2 now
  if ! kill -0 "${step[i]}" 2>/dev/null; then
    wait "${step[i]}"
    conclude "$i" $?
    return
  fi
  # A cancelled job must not queue more jobs.
  if [[ -e ${notes[i]}/command ]] && { ! grep -q '^exec sbatch' "${notes[i]}/command" || is_running; }; then
    run_requested_command "${notes[i]}"
  fi
  [[ $deadline && ! -e ${notes[i]}/stop ]] && : >"${notes[i]}/stop"
  now=$(stat -c %y "${notes[i]}/beat" 2>/dev/null)
  if [[ $now == "${beat[i]}" ]]; then ((quiet[i] += seconds)); else beat[i]=$now quiet[i]=0; fi
  if ((stall_seconds > 0 && quiet[i] > stall_seconds)); then
    echo "$stall_seconds" >>"$folder/notes/$i/stalls"
    kill_step "$i" "no progress for $stall_seconds s"
    conclude "$i" 1 "no progress for $stall_seconds s"
  elif [[ $deadline ]] && ((clock > deadline)); then
    # SLURM never requeues a job that reaches its limit, so end it now and resume from the last checkpoint.
    kill_step "$i" "no checkpoint within warning_seconds"
    : >"${notes[i]}/paused"
    conclude "$i" 1
  fi
}

# Watches the tasks until all have stopped, or until SLURM begins to end the job.
watch_tasks() {
  local i seconds last=$SECONDS idle=0
  while ((${#step[@]})); do
    sleep 0.5
    seconds=$((SECONDS - last)) last=$SECONDS
    if [[ $was_resumed ]] && ((seconds > 1)); then
      # SLURM had suspended the job, this script included. That time is neither a stall nor billed.
      for i in "${!step[@]}"; do echo "$seconds" >>"${notes[i]}/suspensions"; done
      seconds=0
    fi
    was_resumed=
    ((clock += seconds))
    if ((seconds && billed_gpus > task_gpus * ${#step[@]})); then
      ((idle += seconds * (billed_gpus - task_gpus * ${#step[@]})))
      echo "$idle" >"$idle_prefix-$job-${SLURM_RESTART_COUNT:-0}"
    fi
    for i in "${!step[@]}"; do watch_task "$i" "$seconds"; done
    if ((terms > terms_seen)); then
      terms_seen=$terms
      is_running || return 1
    fi
  done
  return 0
}

# Prints the job's nodes and those excluded earlier, but only if the job could run without all of them.
nodes_to_avoid() {
  local earlier bad working
  earlier=$(scontrol show job "$job" | grep -oP 'ExcNodeList=\K[^ (]+')
  bad=$(scontrol show hostnames "$SLURM_JOB_NODELIST${earlier:+,$earlier}" | sort -u)
  working=$(sinfo -h -N -t idle,mixed,allocated,completing -p "$SLURM_JOB_PARTITION" -o %N | sort -u)
  (($(grep -cvxF "$bad" <<<"$working") >= SLURM_JOB_NUM_NODES)) || return
  bad=${bad//$'\n'/,}
  grep -v '^#SBATCH --dependency' "$folder/submission.sh" | sbatch --test-only --exclude="$bad" &>/dev/null &&
    echo "$bad"
}

# Fails if the profile or the site forbids requeueing. The site's refusal is final, so it is not retried.
requeue() {
  local answer=
  ask() {
    is_running || leave_on_slurms_order # Requeueing a cancelled job would revive it.
    answer=$(trap '' TERM; scontrol requeue "$job" 2>&1) || [[ $answer == *disabled* || $answer == *denied* ]]
  }
  ((may_requeue)) && with_retries ask && [[ $answer != *disabled* && $answer != *denied* ]]
}

# Queues the tasks that are wanted and have no job: see `after_job` in cluster.py.
queue_missing_tasks() {
  local here python
  here=$(mktemp -d "$folder/notes/reconcile-XXXXXX") || return
  (trap '' TERM USR2; export JOB_NOTES=$here JOB_NEEDS_SUCCESSOR=${#again[@]}; eval "$reconcile" 2>&1 | sed 's/^/supervisor: /') &
  python=$!
  while kill -0 "$python" 2>/dev/null; do
    if ((terms > terms_seen)); then
      terms_seen=$terms
      is_running || was_ended_by_site || exit 1 # A cancelled job must not queue more jobs.
    fi
    if [[ -e $here/command ]]; then run_requested_command "$here"; else sleep 0.1; fi
  done
  rm -rf "$here"
}

# Asks for a new job for each unfinished task. The note holds the nodes to avoid.
replace_job() {
  local i
  for i in "${!again[@]}"; do
    say "$i" "${again[i]}: a new job will continue"
    echo "${1:-}" >"$folder/notes/$i/again"
  done
  queue_missing_tasks
}

note_requeued() { for task in "${!again[@]}"; do : >"$folder/notes/$task/requeued"; done; }

# SLURM is ending the job, and kills whatever still runs after its KillWait. Meanwhile the ranks try to save.
leave_on_slurms_order() {
  local i
  for i in "${!step[@]}"; do again[i]="SLURM ended the job"; done
  if ((restarts > ${SLURM_RESTART_COUNT:-0})); then
    note_requeued
    again=()
  elif was_ended_by_site; then
    replace_job
  fi
  for i in "${!step[@]}"; do wait "${step[i]}"; done
  for i in "${!again[@]}"; do end "$i"; done
  exit 1
}

clock=0
trap 'deadline=$((clock + warning_seconds * 9 / 10))' USR2
trap '((++terms))' TERM
trap 'was_resumed=1' CONT

first=$((${SLURM_ARRAY_TASK_ID:-0} * per_job))
for ((task = first; task < first + per_job; task++)); do
  [[ -e $folder/task-$task.pkl ]] || break
  mkdir -p "$folder/notes/$task" || exit 1
  rm -f "$folder/notes/$task/requeued"
  if ((per_job > 1)); then log[task]=$folder/task-$task.log; else log[task]=$job_log; fi
  if [[ -e $folder/notes/$task/superseded ]]; then
    end "$task"
  elif [[ ! -e $folder/notes/$task/ended ]]; then # A requeued job skips the tasks that have ended.
    start "$task"
  fi
done
watch_tasks || leave_on_slurms_order

if ((${#again[@]} == 0)); then
  queue_missing_tasks
  exit "$status"
fi
# A job that exits during a preemption's grace time has failed, and is not requeued. So it waits to be ended.
while is_running && [[ $preempted == [0-9]* ]]; do
  sleep 60 &
  ((terms > terms_seen)) || wait $!
  terms_seen=$terms
done
avoided=$([[ $faulty ]] && nodes_to_avoid)
if requeue; then
  for task in "${!again[@]}"; do say "$task" "${again[task]}: requeued"; done
  note_requeued
  # Requeueing sends SIGTERM to all of the job's processes.
  [[ $avoided ]] && (trap '' TERM; scontrol update JobId="$job" ExcNodeList="$avoided")
  exit 0
fi
is_running || leave_on_slurms_order
replace_job "$avoided"
for task in "${!again[@]}"; do end "$task"; done
exit 1
