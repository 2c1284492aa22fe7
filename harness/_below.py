"""`mazes`, which is a top-level package in the checkout and a sibling of this one in the wheel."""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "harness":
    import mazes
else:
    from .. import mazes

UserError, note, digest, read_text = mazes.UserError, mazes.note, mazes.digest, mazes.read_text
