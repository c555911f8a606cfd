"""The settings that say how a result is reached, and never what it is. No step's name depends on them."""

from typing import Any, NamedTuple


class Execution(NamedTuple):
    """
    Attributes:
        mesh: The sizes of the data, fsdp and tensor axes. 0 is worked out.
        adapters: The most in one group. 0 is as many as memory allows.
        row_length: Of the rows that are scored.
        contrast_slots: Rows have room for this many, so that SFT and CAPO share a compiled step.
        described: For a plan, a mesh and the bytes of each of its devices, in the place of this machine's.
    """

    mesh: tuple[int, int, int] = (0, 0, 1)
    remat: bool | str = "auto"
    attention: str = "auto"
    microbatches: int = 0
    adapters: int = 0
    checkpoint_every: int = 0
    checkpoint_minutes: float = 10.0
    eval_every: int = 50
    rows_per_device: int = 2
    prompts_per_device: int = 8
    row_length: int = 512
    contrast_slots: int = 8
    described: tuple[Any, float | None] | None = None
