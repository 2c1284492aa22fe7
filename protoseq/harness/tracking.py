"""Mirror a run's logs to Weights & Biases (--track)."""

import uuid
from pathlib import Path
from typing import Any

from mazes import UserError


def check_installed() -> None:
    try:
        import wandb  # noqa: F401
    except ImportError:
        raise UserError("--track needs: pip install wandb") from None


def start(folder: Path, header: dict[str, Any]) -> Any:
    """Call it before the TensorBoard writer is made. A resumed run continues its mirror."""
    import wandb

    if not (name := folder / "wandb-id.txt").exists():
        name.write_text(uuid.uuid4().hex)
    if wandb.patched["tensorboard"]:  # by an earlier run of this process, for its own folder
        wandb.tensorboard.unpatch()  # type: ignore[attr-defined]
    args = header["args"]
    try:
        return wandb.init(
            project=args["wandb_project_name"],
            entity=args["wandb_entity"],
            name=folder.name,
            id=name.read_text(),
            resume="allow",
            reinit="finish_previous",
            config=args | {"algorithm": header["algorithm"]},
            dir=folder.resolve().parent,  # inside the folder that it watches, it would watch itself
            sync_tensorboard=True,
        )
    except wandb.Error as error:
        raise UserError(f"--track: {' '.join(str(error).split())}") from error
