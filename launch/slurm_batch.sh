#!/bin/bash
# The batch script: runs the tasks, and requeues the job if they stopped unfinished.
# shellcheck disable=SC2154  # The launcher sets the variables.
trap : TERM  # The tasks get SIGTERM too. Outlive it, so that they have time to save.
shard=${SLURM_ARRAY_TASK_ID:-0}
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$shard}
rm -f "$folder/$shard.exit"
# Some versions of srun do not inherit this from sbatch.
[[ $SLURM_CPUS_PER_TASK ]] && export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# Once a task has left, the others get the grace period: they may be finishing a checkpoint.
srun --export=ALL --kill-on-bad-exit=0 --wait="$grace_seconds" \
  bash "$folder/task.sh" >"$folder/$shard.out"
code=$?

# A job that is no longer RUNNING was cancelled, or Slurm is requeueing it already.
if [[ $(squeue --noheader --jobs="$job" --format=%T) != RUNNING ]]; then
  ((code)) && code=75
elif [[ " ${unfinished[*]} " == *" $code "* ]] && ((${SLURM_RESTART_COUNT:-0} < max_restarts)); then
  scontrol requeue "$job"
fi
echo "$code" >"$folder/$shard.exit"
exit "$code"
