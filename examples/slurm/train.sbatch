#!/bin/bash
# Trains until the run is complete, over as many slots as that takes: sbatch train.sbatch CONFIG_OR_RUN
#SBATCH --job-name=milepost
#SBATCH --nodes=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Prefect's own database is SQLite, which does not belong on a shared file system.
export PREFECT_HOME="${TMPDIR:-/tmp}/prefect-$SLURM_JOB_ID"

trap 'warned=1; kill -USR1 "$trainer"' USR1
# SIGTERM is scancel, after which the job must end, or a preemption, after which Slurm requeues it.
trap 'warned=1; terminated=1; kill -TERM "$trainer"' TERM

milepost train "$@" &
trainer=$!
# A signal ends `wait` before the trainer has ended.
while warned=; wait "$trainer"; status=$?; [[ $warned ]] && ((status > 128)); do :; done

if ((status == 75)) && [[ -z ${terminated:-} ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
