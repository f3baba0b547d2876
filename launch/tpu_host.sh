#!/bin/bash
# Controls the worker on one TPU host. The worker outlives the connection that starts it, and each
# action is safe to repeat, since gcloud runs a command again when its connection drops.
# shellcheck disable=SC2154  # The launcher sets the variables.
cd "$(dirname "$0")/.." || exit
PATH=$PATH:/snap/bin

case $1 in
  start)
    exec 9>.mhr/lock  # Held for as long as the worker runs.
    if flock -n 9 && [[ ! -e .mhr/log ]]; then
      : >.mhr/log
      setsid bash .mhr/tpu_host.sh run </dev/null >.mhr/stdout 2>>.mhr/log &
    fi
    ;;
  run)
    if ! { "${reach_api[@]}" || "${reach_api[@]}"; } >/dev/null; then  # Once may be bad luck.
      echo "This host cannot reach the TPU API, so an abandoned pod could not delete itself." \
        "Give its service account the TPU Admin role." >&2
      echo 2 >.mhr/exit
      exit
    fi
    bash .mhr/worker.sh 9>&- &
    worker=$!
    echo "$worker" >.mhr/pid
    # The watchdog's sign of life.
    while kill -0 "$worker" 2>/dev/null; do touch "$PWD.alive"; sleep 0.2; done
    wait "$worker"
    echo $? >.mhr/exit
    ;;
  follow)
    flock .mhr/lock sleep 0.2 &
    tail -n 100 -f -s 0.2 --pid=$! .mhr/log >&2
    # With no exit code the host has rebooted, and the job is unfinished.
    echo "EXIT_CODE=$(cat .mhr/exit 2>/dev/null || echo 75)"
    ;;
  result)
    cat .mhr/stdout
    ;;
  stop)
    flock -n .mhr/lock true || kill -TERM "$(cat .mhr/pid)"
    flock -w "$grace_seconds" .mhr/lock true
    ;;
esac
