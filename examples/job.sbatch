#!/bin/bash
# Runs a dpm script in as many jobs as it takes:  sbatch job.sbatch script.py ARGUMENTS...
# The script must pass checkpoint= to dpm.run.
#SBATCH --ntasks=4
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# dpm run takes its size and its hosts from the allocation.
dpm run "$@" &
job=$!

# Two minutes before the limit, Slurm warns this shell. The job then saves, and ends with 75.
trap 'kill -USR1 $job' USR1
while kill -0 $job 2>/dev/null; do wait $job; done
wait $job
status=$?

if [ $status = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
