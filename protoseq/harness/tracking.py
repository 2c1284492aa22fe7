"""Mirror a run's TensorBoard logs to Weights & Biases."""

from pathlib import Path
from typing import Any

from mazes import UserError, digest

from .flags import Args, shared


def check_tracking(args: Args) -> None:
    if shared(args, "track"):
        try:
            import wandb  # noqa: F401
        except ImportError:
            raise UserError("--track needs: pip install wandb") from None


def start_tracking(args: Args, header: dict[str, Any], folder: Path) -> Any:
    """Call it before the SummaryWriter is made. A resumed run continues its mirror."""
    if not shared(args, "track"):
        return None
    import wandb

    if wandb.patched["tensorboard"]:  # by an earlier run of this process, for its own folder
        wandb.tensorboard.unpatch()  # type: ignore[attr-defined]
    try:
        return wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            name=folder.name,
            id=digest(repr([folder.resolve(), (folder / ".lock").stat().st_mtime]).encode()),
            resume="allow",
            reinit="finish_previous",
            config=header["args"] | {"algorithm": header["algorithm"]},
            dir=folder,
            sync_tensorboard=True,
        )
    except wandb.Error as error:
        raise UserError(f"--track: {' '.join(str(error).split())}") from error
