#!/bin/bash
# slurm.sh [--three | --login] COMMAND...: run it beside a Slurm with four CPUs a node, which ends with it.
# The one node has a network of loopback alone; three are the hosts of hosts.sh.
# With --login there are three, and the command runs on a fourth host, "login", which is no node.
#
#   DPM_TEST_HOSTS   another number of nodes than three
#   DPM_TEST_NODES   the nodes' line of slurm.conf, without "NodeName="
#   DPM_TEST_GPUS    how many GPUs each node has
#   DPM_TEST_SLURM   another Slurm than the installed one, as scripts/with-slurm unpacks it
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
    echo '10.77.0.9 login' >>/run/hosts
    ip netns add login
    ip link add port-login type veth peer name eth0 netns login
    ip link set port-login master switch up
    ip -n login address add 10.77.0.9/24 dev eth0
    ip -n login link set eth0 up
    ip -n login link set lo up
    exec ip netns exec login unshare --uts --mount "$hosts_sh" --become login "${@:2}"
    ;;
--on-three)
    last=$((${DPM_TEST_HOSTS:-3} - 1))
    nodes="host[0-$last]" others=($(seq -f host%g $last))
    unset OMPI_MCA_plm_rsh_agent PRTE_MCA_plm_ssh_agent HYDRA_LAUNCHER HYDRA_LAUNCHER_EXEC
    unset I_MPI_HYDRA_BOOTSTRAP I_MPI_HYDRA_BOOTSTRAP_EXEC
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
cgroups=cgroup/v1 # Slurm 22.05 uses none here, but would look for one
if [ -n "${DPM_TEST_SLURM-}" ]; then
    mount --bind "$DPM_TEST_SLURM"/all/usr/lib/*/slurm-wlm /usr/lib/*/slurm-wlm
    for program in "$DPM_TEST_SLURM"/bin/*; do
        installed=$(PATH=/usr/sbin:/usr/bin type -P "${program##*/}") || continue
        mount --bind "$program" "$installed"
    done
    cgroups=disabled
fi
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
GresTypes=gpu
NodeName=${DPM_TEST_NODES:-$nodes CPUs=4} ${DPM_TEST_GPUS:+Gres=gpu:$DPM_TEST_GPUS}
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
END
echo CgroupPlugin=$cgroups >/run/slurm/cgroup.conf
for ((n = 0; n < ${DPM_TEST_GPUS:-0}; n++)); do
    mknod /run/slurm/gpu$n c 1 $((n ? 6 + n : 5)) # harmless devices, such as /dev/zero
    echo "Name=gpu File=/run/slurm/gpu$n"
done >/run/slurm/gres.conf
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
