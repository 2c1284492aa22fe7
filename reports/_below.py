"""`harness` and `mazes`: top-level packages in the checkout, siblings of this one in the wheel."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "reports":
    import harness
    import mazes
else:
    from .. import harness, mazes

UserError = mazes.UserError
note, digest, MAZES = mazes.note, mazes.digest, mazes.MAZES
BOOKKEEPING, load_results, replacing = harness.BOOKKEEPING, harness.load_results, harness.replacing
