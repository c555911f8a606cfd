"""capo doctor."""

import json
from typing import Annotated

from typer import Option

from capo_jax.cli.options import AsJson
from capo_jax.errors import RunError


def doctor(
    workdir: Annotated[str | None, Option(help="The folder or gs:// path to check (default: a temporary one).")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a new machine or slice."""
    from capo_jax.compute.doctor import Doctor
    from capo_jax.training import hosts

    hosts.connect()
    checks = []
    for check in Doctor(workdir).run():
        checks.append(check)
        if hosts.is_leader() and not as_json:
            print(f"{'ok' if check['ok'] else 'FAILED':8}{check['name']:10}{check['detail']}", flush=True)
            if not check["ok"]:
                print(f"{'':18}{check['advice']}", flush=True)
    failed = [check["name"] for check in checks if not check["ok"]]
    if hosts.is_leader() and as_json:
        print(json.dumps({"ok": not failed, "checks": checks}, indent=2))
    if failed:
        raise RunError(f"{len(failed)} of {len(checks)} checks failed: {', '.join(failed)}.")
