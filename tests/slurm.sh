#!/bin/bash
# slurm.sh COMMAND...: run it beside a one-node Slurm with four CPUs, which ends with it.
# The daemons get a network of loopback alone, and their own /run and process ids.
set -euo pipefail
if [ "${1-}" != --inside ]; then
    exec unshare --net --uts --pid --mount-proc --kill-child "$0" --inside "$@"
fi
shift

hostname node0
mount -t tmpfs none /run
echo '127.0.0.1 localhost node0' >/run/hosts
mount --bind /run/hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name while 127.0.0.1 is the only address

mkdir -m 755 /run/munge /run/slurm /run/slurm/{state,spool}
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed

export SLURM_CONF=/run/slurm/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=node0 CPUs=4
PartitionName=all Nodes=node0 Default=YES State=UP
END
slurmctld
slurmd
for _ in {1..300}; do
    [ "$(sinfo -h -o %t 2>/dev/null)" = idle ] && break
    sleep 0.1
done
"$@"
