"""A layout's process groups, as one rank sees them."""

from typing import Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from skylift.data.batching.split import TokenSplit
from skylift.distributed.collectives import Axis
from skylift.distributed.layout import CONTEXT, CP_TP, DATA, FSDP, REPLICA, Layout
from skylift.distributed.world import World


class Mesh:
    def __init__(self, world: World, layout: Layout, device: torch.device) -> None:
        self.world, self.layout, self.device = world, layout, device
        self.all_ranks = Axis(None, world.size, world.rank)
        self.pp, self.ring, self.ulysses, self.tp = (self._along(name) for name in ("pp", *CP_TP))
        self.context, self.cp_tp, self.replica = (self._along(*names) for names in (CONTEXT, CP_TP, REPLICA))
        self.ep = self._axis(layout.grid().reshape(-1, layout.ep))
        # The first and the last stage, which sum the gradients of a tied embedding and head.
        self.embedding = self._axis(layout.groups(("pp",))[:, [0, -1]]) if layout.pp > 2 else self.pp
        self.data_index = layout.index(world.rank, DATA)
        ring, ulysses, tp = ((axis.index, axis.size) for axis in (self.ring, self.ulysses, self.tp))
        self.split = TokenSplit(ring, ulysses, tp)
        # The key says whether the mesh is for the experts, which need one of their own only with tp or ep.
        kinds = (False, True)[: 1 + (layout.tp * layout.ep > 1)] if layout.size() > layout.pp else ()
        self.fsdp_meshes = {experts: self._fsdp_mesh(experts) for experts in kinds}

    def _along(self, *axes: str) -> Axis:
        return self._axis(self.layout.groups(axes))

    def _axis(self, rank_lists: np.ndarray) -> Axis:
        if rank_lists.shape[1] == 1:
            return Axis()
        group, found = self.world.group(rank_lists.tolist()), np.argwhere(rank_lists == self.world.rank)
        return Axis(group, rank_lists.shape[1], int(found[0, 1])) if len(found) else Axis()

    def _fsdp_mesh(self, experts: bool) -> DeviceMesh:
        """The [replicas, shards] mesh for the dense weights or for those of the experts."""
        layout = self.layout
        across = layout.ep if experts else layout.tp
        shards = layout.size(REPLICA) // across if experts else layout.size(FSDP)
        grid = layout.grid().reshape(layout.pp, layout.replicas, shards, across)
        meshes = grid.transpose(0, 3, 1, 2).reshape(-1, layout.replicas, shards)
        own = meshes[np.argwhere(meshes == self.world.rank)[0, 0]]
        group: Any = self.world.group(meshes.reshape(-1, shards).tolist())
        if layout.replicas == 1:
            return DeviceMesh.from_group(group, self.device.type, mesh_dim_names=("shards",))
        groups = [self.world.group(meshes.transpose(0, 2, 1).reshape(-1, layout.replicas).tolist()), group]
        return DeviceMesh.from_group(groups, self.device.type, own.tolist(), mesh_dim_names=DATA)
