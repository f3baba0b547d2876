#!/bin/bash
# Every TPU host's startup script: deletes the pod once nothing has been uploaded or run here for a
# while. It needs no launcher, so a laptop that dies at any point leaves no idle pod behind.
# shellcheck disable=SC2154  # The launcher sets the variables.
PATH=$PATH:/snap/bin

sleep $((3 * idle_seconds))  # A host boots well before its whole pod is ready.
while true; do
  if [[ -z $(find "$folder".* -maxdepth 0 -newermt "$idle_seconds seconds ago" 2>/dev/null) ]]; then
    "${delete_self[@]}" && exit
  fi
  sleep $((idle_seconds / 10 + 1))
done
