"""Which channels must be widened together, and where they lie in tensors."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Segment(NamedTuple):
    """A run of `width` units along an axis, each taking `repeat` consecutive positions."""

    group: str | None  # None: positions that no widening changes
    width: int
    repeat: int = 1


type Segments = tuple[Segment, ...]


class ChannelAxis(NamedTuple):
    """The axis of a tensor that holds channels, and the groups that they belong to."""

    axis: int
    segments: Segments


class Slot(NamedTuple):
    """One axis of a parameter or buffer.

    A layer's weight `writes` channels along one axis and `reads` them along another; a bias or a
    BatchNorm statistic just `follows` them.
    """

    segments: Segments
    role: Literal["writes", "reads", "follows"]
    conv_groups: int = 1


@dataclass
class Group:
    """Channels that must be widened together, by copying the same units."""

    width: int
    blocks: int = 1  # equal blocks that must all grow by the same number, for grouped convolutions
    obstacle: str | None = None  # why it cannot be widened


@dataclass
class Coupling:
    """A union-find over groups. A group is named by the key of the first weight that writes it."""

    groups: dict[str, Group] = field(default_factory=dict)
    slots: dict[tuple[str, int], Slot] = field(default_factory=dict)
    # The channels of each norm layer, by module name. They are recorded apart from `slots`, since a
    # norm layer may have no parameter or buffer.
    norms: dict[str, Segments] = field(default_factory=dict)
    _merged: dict[str, str] = field(default_factory=dict)

    def root(self, name: str) -> str:
        while name in self._merged:
            name = self._merged[name]
        return name

    def roots(self, segments: Segments) -> set[str]:
        return {self.root(segment.group) for segment in segments if segment.group}

    def written_by(self, key: str, width: int) -> Segments:
        """The channels that a weight creates."""
        self.groups.setdefault(self.root(key), Group(width))
        return (Segment(key, width),)

    def block(self, segments: Segments, obstacle: str) -> None:
        for name in self.roots(segments):
            self.groups[name].obstacle = self.groups[name].obstacle or obstacle

    def divide(self, segments: Segments, blocks: int) -> None:
        for name in self.roots(segments):
            self.groups[name].blocks = math.lcm(self.groups[name].blocks, blocks)

    def join(self, first: Segments, second: Segments, where: str) -> None:
        """Make two axes grow together or, if their segments differ, stop both from growing."""
        obstacle = f"{where} ties it to channels that cannot change with it"
        if [segment[1:] for segment in first] != [segment[1:] for segment in second]:
            self.block(first + second, obstacle)
            return
        for a, b in zip(first, second, strict=True):
            if a.group is None or b.group is None:
                self.block((a, b), obstacle)
            elif len(roots := self.roots((a, b))) == 2:
                root, dropped = (name for name in self.groups if name in roots)
                group = self.groups.pop(dropped)
                self._merged[dropped] = root
                self.divide((a,), group.blocks)
                if group.obstacle:
                    self.block((a,), group.obstacle)

    def bind(self, key: str, axis: int, slot: Slot, where: str) -> None:
        """Record a use of a parameter's axis. A second use couples the channels of both uses."""
        known = self.slots.setdefault((key, axis), slot)
        if known[1:] == slot[1:]:
            self.join(known.segments, slot.segments, where)
        else:
            self.block(known.segments + slot.segments, f"{where} uses {key} in a second way")
