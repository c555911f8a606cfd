#!/usr/bin/env bash
# Runs a sweep on a Cloud TPU slice, takes a new slice after a preemption, and always gives it back.
# `capo launch tpu` puts the settings in the place of the next line.
# SETTINGS
set -uo pipefail

WHERE=("--project=$PROJECT" "--zone=$ZONE" "${COMMON_FLAGS[@]}")
owned=false

queue() { gcloud compute tpus queued-resources "$1" "$NAME" "${WHERE[@]}" "${@:2}"; }
machine() { gcloud compute tpus tpu-vm "$@" "${WHERE[@]}"; }
storage() { gcloud storage "$@" "--project=$PROJECT" "${COMMON_FLAGS[@]}" --quiet; }
on_workers() { machine ssh "$NAME" "${SSH_FLAGS[@]}" --worker=all "--command=$1"; }
say() { echo "capo: $*" >&2; }

# The request's state, or GONE if there is none. It fails if gcloud cannot tell.
describe() {
  local said
  if said=$(queue describe "--format=value(state.state)" 2>&1); then
    grep -Ex '[A-Z_]+' <<<"$said" | tail -n 1
  elif [[ $said == *NOT_FOUND* ]]; then
    echo GONE
  else
    echo "$said" >&2
    return 1
  fi
}

# Waits until gcloud can tell: a lost connection or login says nothing of the slice.
state() {
  describe && return
  say "gcloud cannot see $NAME, which may be running and billed. Waiting until it can."
  until sleep "$POLL_SECONDS" && describe 2>/dev/null; do :; done
}

release() {
  local try
  "$owned" || return 0
  for try in 1 2 3 4 5; do
    if queue delete --force --quiet || [[ $(describe) == GONE ]]; then
      owned=false
      return 0
    fi
    sleep "$((try * POLL_SECONDS))"
  done
  say "COULD NOT DELETE $NAME, WHICH MAY STILL BE BILLED. Run:"
  say "gcloud compute tpus queued-resources delete $NAME ${WHERE[*]} --force"
  return 1
}

# shellcheck disable=SC2317,SC2329  # The EXIT trap calls it.
finish() {
  local status=$?
  trap '' INT TERM HUP
  release || status=1
  exit "$status"
}

# gcloud parts a list at commas, unless it is given another delimiter between carets.
create() {
  gcloud "${CREATE_TRACK[@]}" compute tpus queued-resources create "$NAME" "${WHERE[@]}" "--node-id=$NAME" \
    "--accelerator-type=$ACCELERATOR" "--runtime-version=$RUNTIME" "${CREATE_FLAGS[@]}" \
    "--metadata-from-file=^;;^startup-script=$GUARD"
}

# The request stays ACTIVE when maintenance or a failed repair takes its machines.
has_lost_machines() {
  machine describe "$NAME" "--format=value(state)" | grep -Eqx 'PREEMPTED|TERMINATED|STOPPED|UNKNOWN'
}

# The functions below return 75 to ask for a new slice.
acquire() {
  local found
  found=$(describe) || return 1
  if [[ $found != GONE ]]; then
    say "$NAME already exists, and is not this run's to delete. Choose another --name."
    return 2
  fi
  owned=true
  if ! create; then
    [[ $(describe) == GONE ]] && owned=false
    return 1
  fi
  while true; do
    case $(state) in
      ACTIVE) return 0 ;;
      SUSPENDING | SUSPENDED) return 75 ;;
      FAILED | DELETING | GONE) say "The request for $NAME failed." && return 1 ;;
    esac
    sleep "$POLL_SECONDS"
  done
}

# To one worker at a time: gcloud copies to several at once only with the key in an agent.
copy_bundle() {
  local addresses worker=0
  addresses=$(machine describe "$NAME" "--format=value(networkEndpoints[].ipAddress)") || return 1
  for _ in ${addresses//;/ }; do
    machine scp "$BUNDLE" "$NAME:capo-bundle.tar" "${SSH_FLAGS[@]}" "--worker=$((worker++))" || return 1
  done
}

install() {
  copy_bundle &&
    on_workers "mkdir -p capo && tar -xf capo-bundle.tar -C capo && rm capo-bundle.tar && bash capo/worker.sh install" &&
    on_workers "bash capo/worker.sh start" && return 0
  [[ $(state) == ACTIVE ]] && return 1
  return 75
}

# The sweep runs detached, so a dropped connection does not end it. Any worker may be JAX's first process.
watch() {
  local states status silent=0
  while sleep "$POLL_SECONDS" && [[ $(state) == ACTIVE ]]; do
    if states=$(on_workers "bash capo/worker.sh status"); then silent=0; else silent=$((silent + 1)); fi
    ((silent > 0)) && has_lost_machines && return 75
    ((silent == 10)) && say "SSH cannot reach $NAME, which is still running and billed. Waiting until it can."
    states=$(sed -n 's/^state=//p' <<<"$states")
    # A worker was stopped by SIGTERM, or restarted. Whatever then befell the others follows from that.
    grep -Eqx '75|143|dead' <<<"$states" && return 75
    status=$(grep -Ex '[1-9][0-9]*' <<<"$states" | sort -n | head -n 1)
    if [[ -n $status ]]; then
      ((silent > 0)) && return 75 # One is out of reach, and the others have lost their peer.
      sleep "$POLL_SECONDS" && [[ $(state) != ACTIVE ]] && return 75
      say "The sweep ended with status $status on a worker."
      return "$status"
    fi
    ((silent == 0 || silent >= 10)) && [[ $(sort -u <<<"$states") == 0 ]] && return 0
  done
  return 75
}

# With the login of this machine. The workers' service account needs the same rights.
if [[ -n $PROBE ]] && ! { echo | storage cp - "$PROBE" && storage rm "$PROBE"; }; then
  say "Cannot write ${PROBE%/*}, so nothing was rented. Check the bucket's name and your rights, or add --no-check."
  exit 2
fi

trap finish EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

for ((restarts = 0; restarts <= MAX_RESTARTS; restarts++)); do
  acquire && install && watch
  status=$?
  ((status == 75)) || exit "$status"
  say "$NAME was preempted, or has lost a machine."
  release || exit 1
done
say "Giving up after $MAX_RESTARTS restarts."
exit 1
