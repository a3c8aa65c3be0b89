#!/bin/bash
# slurm.sh [--three | --login] COMMAND...: run it beside a Slurm with four CPUs a node, which ends with it.
# The one node has a network of loopback alone; three are the hosts of hosts.sh.
# With --login there are three, and the command runs on a fourth host, "login", which is no node.
set -euo pipefail
hosts_sh=$(dirname "$(realpath "$0")")/hosts.sh
own_pids=(unshare --pid --mount-proc --kill-child)

case ${1-} in
--three)
    exec "${own_pids[@]}" "$hosts_sh" "$0" --on-three "${@:2}"
    ;;
--login)
    exec "$0" --three "$0" --on-login "${@:2}"
    ;;
--on-login)
    echo '10.77.0.13 login' >>/run/hosts
    ip netns add login
    ip link add port3 type veth peer name eth0 netns login
    ip link set port3 master switch up
    ip -n login address add 10.77.0.13/24 dev eth0
    ip -n login link set eth0 up
    ip -n login link set lo up
    exec ip netns exec login unshare --uts --mount "$hosts_sh" --become login "${@:2}"
    ;;
--on-three)
    nodes='host[0-2]' others=(host1 host2)
    unset OMPI_MCA_plm_rsh_agent PRTE_MCA_plm_ssh_agent HYDRA_LAUNCHER HYDRA_LAUNCHER_EXEC
    ;;
--on-one)
    nodes=node0 others=()
    hostname node0
    mount -t tmpfs none /run
    mount -t tmpfs none /dev/shm
    echo '127.0.0.1 localhost node0' >/run/hosts
    mount --bind /run/hosts /etc/hosts
    ip link set lo up
    ip address add 127.0.0.2/8 dev lo # Slurm resolves no name while 127.0.0.1 is the only address
    ;;
*)
    exec "${own_pids[@]}" --net --uts "$0" --on-one "$@"
    ;;
esac
shift

mkdir -m 755 /run/munge /run/slurm /run/slurm/state
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed

export SLURM_CONF=/run/slurm/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=$(hostname)
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
TmpFS=/dev/shm
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
NodeName=$nodes CPUs=4
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=$nodes Default=YES State=UP
PartitionName=urgent Nodes=$nodes PriorityTier=2 State=UP
END
echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf # it uses none, but would look for one
slurmctld
slurmd
for host in "${others[@]}"; do
    "$hosts_sh" --ssh "$host" "SLURM_CONF=$SLURM_CONF slurmd"
done
for _ in {1..300}; do
    [ "$(sinfo -h -o %t 2>/dev/null)" = idle ] && break
    sleep 0.1
done
"$@"
