"""The options of W&B logging, which the command line reads before anything heavy is imported."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

lazy import wandb

from layermix.core.errors import InputError


@dataclass(frozen=True)
class WandbSettings:
    """Logging to Weights & Biases.

    Args:
        mode: The default is $WANDB_MODE, else `offline`, which uploads nothing. Under
            `wandb agent` it is `online`.
        project: The default is $WANDB_PROJECT, else `layermix`.
        entity: The user or team that owns the project.
        group: Runs that W&B shows together. The default is $WANDB_RUN_GROUP, else the run's name.
        log_text: Include the prompts, contexts and responses that the report shows.
    """

    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    log_text: bool = False

    @property
    def chosen_mode(self) -> str:
        usual = "online" if os.environ.get("WANDB_SWEEP_ID") else "offline"
        mode = self.mode or os.environ.get("WANDB_MODE") or usual
        return {"dryrun": "offline", "run": "online"}.get(mode, mode)

    def group_for(self, folder: Path) -> str:
        return self.group or os.environ.get("WANDB_RUN_GROUP") or folder.name

    def check(self) -> None:
        """W&B would prompt, or fail, only when the run first logs."""
        if self.chosen_mode not in ("online", "offline", "disabled"):
            raise InputError("WANDB_MODE must be online, offline or disabled.")
        if self.chosen_mode == "online" and not wandb.login(prompt=False, verify=False):
            raise InputError(
                "W&B is set to online, but you are not logged in. Run `wandb login`, set "
                "WANDB_API_KEY, or pass --wandb.mode offline."
            )
