#!/bin/bash
# Trains until the run is complete, over as many slots as that takes: sbatch train.sbatch CONFIG_OR_RUN
# For more GPUs, give each a task: sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 train.sbatch RUN
#SBATCH --job-name=milepost
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=4G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Prefect's own database is SQLite, which does not belong on a shared file system.
export PREFECT_HOME="${TMPDIR:-/tmp}/prefect-$SLURM_JOB_ID"

# This script gets SIGTERM from scancel, after which the job must end, or at a preemption, which Slurm requeues itself.
trap 'terminated=1' TERM

# srun exits with the largest code of its tasks, and only the first knows what became of the run.
task='trap : INT TERM USR1 USR2; milepost train "$@"; exit $((SLURM_PROCID ? 0 : $?))'

# Slurm sends its warnings, and the signal that starts a preemption's grace time, only to the tasks of srun.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=0 --wait=0 bash -c "$task" task "$@"
status=$?

# 75 asks for another slot. 1 is a failure that may pass, such as an outage, and gets six more tries in a row.
# Another try will not cure 2 or 3.
failures="slurm-$SLURM_JOB_ID.failures"
if ((status == 1)); then
    date >>"$failures"
    (($(wc -l <"$failures") <= 6)) && again=1
else
    rm -f "$failures"
    ((status == 75)) && again=1
fi
if [[ -n ${again:-} && -z ${terminated:-} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
