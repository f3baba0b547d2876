#!/bin/bash
# One Slurm task: turns Slurm's variables into mhr's, and becomes the worker.
# shellcheck disable=SC2154  # The launcher sets the variables.
if ((shards)); then
  command+=("--shard=$SLURM_ARRAY_TASK_ID/$shards")
elif ((SLURM_NTASKS > 1)); then
  host=127.0.0.1
  ((SLURM_JOB_NUM_NODES > 1)) && host=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | head -n 1)
  export MHR_COORDINATOR=$host:$((20000 + SLURM_JOB_ID % 10000))
  export MHR_PROCESS_COUNT=$SLURM_NTASKS MHR_PROCESS_ID=$SLURM_PROCID
  export MHR_LOCAL_DEVICE_IDS=$SLURM_LOCALID
fi
for variable in "${variables[@]}"; do export "${variable?}"; done
# -P keeps the working directory behind the copy of the code that was made at submission.
export PYTHONPATH=$folder:.${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -P -m mhr "${command[@]}"
