#!/usr/bin/env bash
# The startup script of each TPU worker. It gives back a slice that its launcher has left, once no sweep runs on it.
# SETTINGS
set -uo pipefail

# worker.sh touches this folder whenever the launcher calls it, and locks it while the sweep runs.
mkdir -p "$IN_USE"
chmod a+rwx "$IN_USE"
touch "$IN_USE"

guard() {
  while sleep "$POLL_SECONDS"; do
    flock --nonblock "$IN_USE" true || touch "$IN_USE"
    (($(date +%s) - $(stat --format=%Y "$IN_USE") > IDLE_SECONDS)) || continue
    echo "capo: $NAME is idle and its launcher is gone, so it is deleted."
    gcloud compute tpus queued-resources delete "$NAME" "--project=$PROJECT" "--zone=$ZONE" --force --quiet --async && return
  done
}

guard >>"$IN_USE.log" 2>&1 </dev/null &
