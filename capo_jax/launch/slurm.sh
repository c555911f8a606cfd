#!/usr/bin/env bash
# One cell of a sweep for each task of a job array, with one process on each node.
# `capo launch slurm` puts the #SBATCH lines and the settings in the place of the next line.
# SETTINGS
set -uo pipefail

# JAX falls back to the CPU if it cannot use the GPUs.
export CAPO_NEEDS_ACCELERATOR=$HAS_GPUS

if ((SLURM_JOB_NUM_NODES > 1)); then
  first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  export CAPO_COORDINATOR="$first_node:$((20000 + SLURM_JOB_ID % 10000))"
  export CAPO_PROCESS_COUNT="$SLURM_JOB_NUM_NODES"
fi

# In Slurm 22.05 and 23.02, srun does not inherit this from the job.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

# shellcheck disable=SC2016  # Each task reads its own SLURM_PROCID.
srun bash -c 'CAPO_PROCESS_INDEX=$SLURM_PROCID exec "$@"' capo "${COMMAND[@]}" --cell "$SLURM_ARRAY_TASK_ID"
status=$?

# Before the time limit Slurm sends SIGTERM to the tasks, which save and exit with 75 (or with 143, if
# they were still starting). scancel ends this script too, so a cancelled job never gets here.
if ((status == 75 || status == 143)); then
  if ((${SLURM_RESTART_COUNT:-0} < MAX_RESTARTS)); then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
  else
    echo "Giving up after $MAX_RESTARTS restarts." >&2
  fi
fi
exit "$status"
