#!/usr/bin/env bash
# What launch/tpu.sh runs on each TPU worker, in the unpacked bundle: install, start or status.
# SETTINGS
set -euo pipefail
cd "$(dirname "$0")"

# For guard.sh, which gives back a slice that is not in use. The sweep inherits the lock.
mkdir -p "$IN_USE"
touch "$IN_USE"
exec 8<"$IN_USE"
flock --shared 8

case $1 in
  install)
    # The TPU images have Python 3.10, which is too old.
    python3 -m pip install --quiet --user uv
    python3 -m uv venv --quiet --clear --python "$PYTHON_VERSION" venv
    python3 -m uv pip install --quiet --python venv --requirement requirements.txt
    ;;
  start)
    rm -f status shown
    touch log
    # The sweep inherits this lock, so it is free just when the sweep is gone.
    exec 9>alive
    flock 9
    setsid bash worker.sh run >>log 2>&1 </dev/null &
    ;;
  run)
    set -a
    # shellcheck disable=SC1091  # Written with the bundle.
    source secrets.env
    set +ae
    HF_HOME=$(realpath "$MODELS") CAPO_COORDINATOR=auto CAPO_NEEDS_ACCELERATOR=1 \
      venv/bin/python -m capo_jax sweep "${CELLS[@]}" --config sweep.json --workdir "$WORKDIR"
    echo $? >status.new
    mv status.new status
    ;;
  status)
    # New lines of the log go to standard error, and the state to standard output.
    state=$(flock --nonblock alive echo dead || echo running)
    state=$(cat status 2>/dev/null || echo "$state")
    lines=$(wc -l <log)
    head -n "$lines" log | tail -n "+$(($(cat shown 2>/dev/null || echo 0) + 1))" >&2
    echo "$lines" >shown
    echo "state=$state"
    ;;
esac
