#!/bin/bash
# Stands in for a host's pip and for the uv that it installs: records the call, installs nothing.
echo "$TPU_WORKER_ID $*" >>"$CLOUD/installs"
case "$1 $2" in
  "-m pip") mkdir -p .mhr/uv/bin && cp "$0" .mhr/uv/bin/uv ;;
  venv*) mkdir -p .mhr/venv/bin && ln -s "$BARE_PYTHON" .mhr/venv/bin/python ;;
esac
