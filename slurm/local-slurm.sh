#!/usr/bin/env bash
# Starts a real, throw-away SLURM on this host, on loopback. It has 2 nodes, each with 4 pretend CPUs and 2 pretend GPUs.
#   local-slurm.sh up; eval "$(local-slurm.sh env)"; ...; local-slurm.sh down
# Run as root. `local-slurm.sh install` fetches Debian's packages. It uses no systemd, cgroups or /etc files,
# and has no accounting, so whatever passes here needs no sacct.
# Partitions: debug, grace (10 s of grace time), cancel (preemption cancels), whole (whole nodes),
#             and urgent (preempts all of those).
# Settings: LOCAL_SLURM_DIR (short path, no spaces), LOCAL_SLURM_PORT (it and the next 2),
#           LOCAL_SLURM_EXTRA (lines appended to slurm.conf).
set -euo pipefail
D=${LOCAL_SLURM_DIR:-${TMPDIR:-/tmp}/local-slurm}
P=${LOCAL_SLURM_PORT:-16817}
# The nodes are named by their addresses, so that the names resolve without an entry in /etc/hosts.
NODES=(127.0.0.1 127.0.0.2)
export SLURM_CONF=$D/slurm.conf PATH=$PATH:/usr/sbin

die() { echo "local-slurm: $*" >&2; exit 1; }
retry() { local i; for ((i = 0; i < $1 * 10; i++)); do "${@:2}" &>/dev/null && return 0; sleep 0.1; done; return 1; }
# A pid counts only if it is alive and was started for this directory (pids get reused).
gone() { ! grep -qszxF "SLURM_CONF=$SLURM_CONF" "/proc/$1/environ"; }
alive() { [[ -s $D/run/$1.pid ]] && ! gone "$(<"$D/run/$1.pid")"; }
idle() { [[ $(sinfo -h -N -p debug -t idle | wc -l) == "${#NODES[@]}" ]]; }
drained() { [[ -z $(squeue -h) ]]; }
daemons() { printf 'slurmd-%s\n' "${NODES[@]}"; echo slurmctld munged; }

configure() {
  cat >"$SLURM_CONF" <<CONF
ClusterName=local
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=$P
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
# A requeued job waits cred_expire+1 seconds; the default is 120.
AuthInfo=socket=$D/run/munge.sock,cred_expire=5
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool/%n
SlurmctldPidFile=$D/run/slurmctld.pid
SlurmdPidFile=$D/run/slurmd-%n.pid
SlurmctldLogFile=$D/log/slurmctld.log
SlurmdLogFile=$D/log/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=2
JobAcctGatherParams=OverMemoryKill
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=12
# This is small, so that the tests have to split a long array.
MaxArraySize=10
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=${NODES[0]} NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((P + 1)) CPUs=4 RealMemory=11000 Gres=gpu:2
NodeName=${NODES[1]} NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=$((P + 2)) CPUs=4 RealMemory=11000 Gres=gpu:2
PartitionName=debug Nodes=ALL Default=YES PriorityTier=1
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=10
PartitionName=cancel Nodes=ALL PriorityTier=1 PreemptMode=CANCEL
PartitionName=whole Nodes=ALL PriorityTier=1 OverSubscribe=EXCLUSIVE
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
${LOCAL_SLURM_EXTRA:-}
CONF
  echo CgroupPlugin=cgroup/v1 >"$D/cgroup.conf"   # unused, but autodetected v2 would want systemd
  ln -sf /dev/null "$D/gpu0"; ln -sf /dev/zero "$D/gpu1"   # must be devices, or CUDA_VISIBLE_DEVICES is not set
  echo "Name=gpu File=$D/gpu[0-1] Flags=nvidia_gpu_env" >"$D/gres.conf"
}

up() {
  local n missing=0
  [[ $EUID == 0 ]] || die "run as root"
  for n in $(daemons); do alive "$n" || missing=1; done
  [[ $missing == 1 ]] || { echo "already up"; return; }
  # SLURM listens on whatever the host name resolves to.
  [[ $(getent ahostsv4 "$(hostname)" | awk '{print $1}' | sort -u) == 127.0.0.1 ]] ||
    die "the host name must resolve to 127.0.0.1 only"
  [[ ! -e $D || -e $D/.local-slurm ]] || die "$D exists and was not made by this script"
  down
  rm -rf "$D"/{run,state,spool,log}   # every start is a new cluster: job ids restart at 1
  umask 022; mkdir -p "$D"/{run,state,log} "${NODES[@]/#/$D/spool/}"; touch "$D/.local-slurm"
  cd "$D"; configure
  trap 'down; die "start failed, see $D/log"' EXIT
  head -c 128 /dev/urandom | install -m 600 /dev/stdin munge.key
  munged --key-file="$D/munge.key" --socket="$D/run/munge.sock" --pid-file="$D/run/munged.pid" \
    --log-file="$D/log/munged.log" --seed-file="$D/run/munge.seed"
  slurmctld
  for n in "${NODES[@]}"; do slurmd -N "$n"; done
  retry 30 idle
  if ss -Hltn "sport >= :$P and sport <= :$((P + 2))" | awk '{print $4}' | grep -v '^127\.0\.0\.1:'; then
    die "a daemon is listening beyond loopback"
  fi
  trap - EXIT
  echo "up: $SLURM_CONF"
}

down() {
  local n p
  # Jobs outlive the daemons, so end them first.
  if alive slurmctld; then
    squeue -h -o %F | sort -u | xargs -r scancel || true
    retry 20 drained || echo "local-slurm: some jobs did not end" >&2
  fi
  for n in $(daemons); do
    if alive "$n"; then
      p=$(<"$D/run/$n.pid"); kill "$p" || true
      retry 15 gone "$p" || kill -9 "$p"
    fi
    rm -f "$D/run/$n.pid"
  done
}

install_packages() {
  if command -v slurmctld slurmd sbatch munged ss | wc -l | grep -qx 5; then return; fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2
}

case ${1:-} in
  install) install_packages ;;
  up) up ;;
  down) down ;;
  env) printf 'export SLURM_CONF=%q GLOO_SOCKET_IFNAME=lo\n' "$SLURM_CONF" ;;
  *) die "usage: $0 install|up|down|env" ;;
esac
