"""capo doctor."""

import argparse
import json

from capo_jax.compute.doctor import Doctor
from capo_jax.errors import RunError
from capo_jax.training import hosts


def doctor(args: argparse.Namespace) -> None:
    hosts.connect()
    checks = []
    for check in Doctor(args.workdir).run():
        checks.append(check)
        if hosts.is_leader() and not args.json:
            print(f"{'ok' if check['ok'] else 'FAILED':8}{check['name']:10}{check['detail']}", flush=True)
            if not check["ok"]:
                print(f"{'':18}{check['advice']}", flush=True)
    failed = [check["name"] for check in checks if not check["ok"]]
    if hosts.is_leader() and args.json:
        print(json.dumps({"ok": not failed, "checks": checks}, indent=2))
    if failed:
        raise RunError(f"{len(failed)} of {len(checks)} checks failed: {', '.join(failed)}.")
