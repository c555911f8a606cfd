"""capo audit."""

import argparse
import pathlib

from capo_jax import pages, storage
from capo_jax.cli.data import corpus_of
from capo_jax.console import log, print_json, print_table
from capo_jax.evaluation.annotators import audit as auditing
from capo_jax.evaluation.annotators import audit_page

_ROWS_SHOWN = 15


def audit(args: argparse.Namespace) -> None:
    found = auditing.audit(corpus_of(args))
    if args.out or not args.json:
        path = args.out or f"audit-{pathlib.Path(args.source).stem}.html"
        storage.write_text(path, audit_page.make_page(found).html())
        log.info("The page is %s", path)
    if args.json:
        print_json(found)
        return
    print(audit_page.verdict(found), *(f"Warning: {warning}" for warning in found["warnings"]), sep="\n")
    for title, text, header, rows in audit_page.sections(found):
        print(f"\n{title}. {text}\n")
        if rows:
            print_table(header, [list(map(pages.show, row)) for row in rows[:_ROWS_SHOWN]])
        if len(rows) > _ROWS_SHOWN:
            print(f"The page has {len(rows) - _ROWS_SHOWN} more rows.")
