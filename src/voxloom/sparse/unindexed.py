"""The planners for sites that bring no index, as inside `jax.jit`: only the data can tell an index's size.

Each takes (coords, batch) for a set of sites, builds the index for the length of the call, and returns none.
"""

from typing import Any

from voxloom.frameworks import Op, Spec
from voxloom.runtime.dispatch import Buffer
from voxloom.sparse.planners import index_sites, plan_generated, plan_onto, plan_submanifold


def _without_index(planner: Op) -> Op:
    results = slice(1 if planner is plan_generated else 0, None)

    def forward(*arrays: Buffer, **options: Any) -> tuple[Buffer, ...]:
        sites: list[Buffer] = []
        for coords, batch in zip(arrays[::2], arrays[1::2]):
            sites += index_sites.forward(coords, batch, shape=None, batch_size=None)[:3]
        return planner.forward(*sites, **options)[results]

    def shapes(*specs: Spec, **options: Any) -> tuple[Spec, ...]:
        return planner.shapes(None, *specs, **options)[results]

    return Op(f"{planner.name}_unindexed", forward, shapes)


PLANNERS = {planner: _without_index(planner) for planner in (plan_submanifold, plan_onto, plan_generated)}

# As `index_sites`, but returns only (coords, batch).
check_sites = Op(
    "check_sites",
    lambda *buffers, **options: index_sites.forward(*buffers, **options)[1:3],
    lambda *specs, **options: index_sites.shapes(*specs, **options)[1:3],
)
