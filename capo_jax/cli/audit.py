"""capo audit."""

import pathlib

from capo_jax.cli.data import corpus_of
from capo_jax.cli.options import AsJson, Overrides, PagePath, Source, SourceConfig
from capo_jax.console import print_json, print_table


def audit(
    source: Source,
    overrides: Overrides,
    config: SourceConfig = None,
    out: PagePath = None,
    as_json: AsJson = False,
) -> None:
    """The quality of each annotator."""
    from capo_jax import pages
    from capo_jax.evaluation.annotators import audit as auditing
    from capo_jax.evaluation.annotators import audit_page

    found = auditing.audit(corpus_of(source, config, overrides))
    if out or not as_json:
        audit_page.make_page(found).write(out or f"audit-{pathlib.Path(source).stem}.html")
    if as_json:
        print_json(found)
        return
    print(audit_page.verdict(found), *(f"Warning: {warning}" for warning in found["warnings"]), sep="\n")
    for section in audit_page.sections(found):
        print(f"\n{section.title}. {section.note}\n")
        if section.rows:
            print_table(section.header, [list(map(pages.show, row)) for row in section.rows])
        if section.more:
            print(f"The page has {len(section.more)} more rows.")
