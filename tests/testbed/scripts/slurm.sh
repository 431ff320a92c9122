#!/bin/bash
# slurm.sh TASK-PROLOG, nested in `sandbox.sh exec` after gpu-nodes.sh: start a Slurm of one node,
# with 8 shards on one GPU and 100 on the other. gres.conf lists the GPUs in another order than NVML does.
set -euo pipefail
. "$(dirname "$0")/env.sh"
unset "${!SLURM_@}"; PATH=$PATH:/usr/sbin
S=$WORK/slurm; mkdir -p "$S"/{state,spool} /etc/slurm /run/munge
echo "$NODE_IP $NODE" >"$S/hosts"; echo "127.0.0.1 localhost" >>"$S/hosts"; mount --bind "$S/hosts" /etc/hosts
cat >/etc/slurm/slurm.conf <<EOF
ClusterName=test
SlurmctldHost=$NODE
SlurmUser=root
StateSaveLocation=$S/state
SlurmdSpoolDir=$S/spool
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
TaskProlog=$1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
GresTypes=gpu,shard
NodeName=$NODE CPUs=8 Gres=gpu:2,shard:108
PartitionName=all Nodes=ALL Default=YES
EOF
cat >/etc/slurm/gres.conf <<EOF
Name=gpu File=/dev/nvidia1
Name=gpu File=/dev/nvidia0
Name=shard Count=8 File=/dev/nvidia1
NodeName=other[1-2],$NODE Name=shard Count=100 File=/dev/nvidia0
NodeName=other3 Name=shard Count=2 File=/dev/nvidia[0-1]
EOF
printf 'CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n' >/etc/slurm/cgroup.conf
(umask 077; head -c 128 /dev/urandom >"$S/munge.key")
bg munged munged --foreground --force --key-file "$S/munge.key" --seed-file "$S/munge.seed"
await munged 30 munge -n
bg slurmctld slurmctld -D
bg slurmd slurmd -D
idle() { [ "$(sinfo -h -o %t)" = idle ]; }
await slurm 60 idle || { tail "$WORK"/log/slurm*.log >&2; exit 1; }
