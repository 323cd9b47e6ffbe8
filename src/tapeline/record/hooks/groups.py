"""Notes this process's rank, and who else is in each of its torch.distributed groups."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from tapeline.record import notes
from tapeline.record.patches import ModulePatches, Patches
from tapeline.schema.layout import GROUP_FACT

_MODULE = "torch.distributed.distributed_c10d"


def group_notes() -> ModulePatches:
    """They cost nothing until a group is made."""
    return ModulePatches(_MODULE, _note_groups)


def _note_groups(patches: Patches, c10d: ModuleType) -> None:
    """Those that there are, and those to come. The shim notes each collective's group."""
    import inspect  # slow to import, but torch has done so

    if c10d.is_initialized():
        _note_rank(c10d.get_rank(), c10d.get_world_size())
        for group, members in list(c10d._world.pg_group_ranks.items()):
            if name := c10d._world.pg_names.get(group):
                _note_members(name, list(members))

    def noting(make: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **keywords: Any) -> Any:
            # Before it is made: a job that hangs in there still shows its ranks.
            with notes.contained("note a process group"):
                given = inspect.signature(make).bind(*args, **keywords).arguments
                rank, size = given["group_rank"], given["group_size"]
                members = given["global_ranks_in_group"]
                if not members and size > 0:  # MPI's ranks come from its launcher
                    _note_rank(rank, size)
                if rank is not None and size > 0:
                    _note_members(given["group_name"], members or range(size))
            return make(*args, **keywords)

        return wrapper

    patches.wrap(c10d, "_new_process_group_helper", noting)


def _note_rank(rank: int, world_size: int) -> None:
    notes.describe_process(rank=int(rank), rank_from="process group", world_size=int(world_size))


def _note_members(name: str, members: Sequence[int]) -> None:
    ranks = list(map(int, members))  # in the group's own order, by which calls name their peers
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    stride = {"start": ranks[0], "stop": ranks[-1] + 1, "step": step}
    is_regular = step > 0 and ranks == list(range(*stride.values()))
    notes.describe_process(**{GROUP_FACT + name: stride if is_regular else ranks})
