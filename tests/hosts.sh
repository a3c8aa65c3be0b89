#!/bin/bash
# hosts.sh COMMAND...: run it on "host0", in a private network that also has host1 and host2.
# Each host has its own name, address, /dev/shm and clock. MPI reaches them through this script.
# DPM_TEST_HOSTS chooses another number of hosts than 3.
set -euo pipefail
self=$(realpath "$0")

case ${1-} in
--ssh)
    shift
    while [[ $1 == -* ]]; do shift; done
    host=$1
    shift
    # As ssh would, start with next to no environment.
    exec env -i HOME="$HOME" PATH="$PATH" ${DPM_TEST_MARK:+DPM_TEST_MARK="$DPM_TEST_MARK"} \
        ip netns exec "$host" unshare --uts --mount --time --monotonic "${host#host}000" --fork \
        "$self" --become "$host" bash -c "$*"
    ;;
host[0-9]*) # Hydra takes no options for its rsh
    exec "$self" --ssh "$@"
    ;;
--become)
    hostname "$2"
    mount -t tmpfs none /dev/shm
    export TMPDIR=/dev/shm
    shift 2
    exec "$@"
    ;;
--build)
    shift
    mount -t tmpfs none /run
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.77.0.10/24 dev switch
    ip link set switch up
    printf '127.0.0.1 localhost\n10.77.0.10 host0\n' >/run/hosts
    mount --bind /run/hosts /etc/hosts
    for ((n = 1; n < ${DPM_TEST_HOSTS:-3}; n++)); do
        echo "10.77.0.$((10 + n)) host$n" >>/run/hosts
        ip netns add host$n
        ip link add port$n type veth peer name eth0 netns host$n
        ip link set port$n master switch up
        ip -n host$n address add 10.77.0.$((10 + n))/24 dev eth0
        ip -n host$n link set eth0 up
        ip -n host$n link set lo up
    done
    export OMPI_MCA_plm_rsh_agent="$self --ssh" PRTE_MCA_plm_ssh_agent="$self --ssh"
    export OMPI_MCA_mpi_yield_when_idle=1 # the hosts share their cores, which MPI cannot know
    export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC=$self
    export I_MPI_HYDRA_BOOTSTRAP=rsh I_MPI_HYDRA_BOOTSTRAP_EXEC=$self
    exec "$self" --become host0 "$@"
    ;;
*)
    exec unshare --net --mount --uts "$self" --build "$@"
    ;;
esac
