#!/usr/bin/env bash
# Registers the sweep with W&B and starts one agent. Agents on other machines need the same work directory.
# `capo launch wandb` puts the settings in the place of the next line.
# SETTINGS
set -euo pipefail

registered=$("${WANDB[@]}" sweep "$SWEEP_FILE" 2>&1) || {
  echo "$registered" >&2
  exit 1
}
sweep=$(sed -n 's/.*wandb agent //p' <<<"$registered" | tail -n 1)
if [[ -z $sweep ]]; then
  echo "$registered" >&2
  exit 1
fi
echo "To add an agent, run: wandb agent --forward-signals $sweep" >&2
exec "${WANDB[@]}" agent --forward-signals "$sweep"
