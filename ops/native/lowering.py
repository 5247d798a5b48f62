"""Lowering a `Program` to LLVM IR. Its tiles are stored, written back later, or folded."""

from __future__ import annotations

from typing import Any

from ndflow.ops.native.memory import INDEX
from ndflow.ops.native.program import TILES_HELD, Program
from ndflow.ops.native.reduction_lowering import Folding
from ndflow.ops.native.tile_lowering import Team, Tiles


def lower(program: Program) -> str:
    team = Team()
    tiles = Tiles(program, team)
    if program.fold:
        Folding(program.fold, program.arrays[-1][0], team, tiles).emit()
    elif program.write_back:
        _lag(team, tiles, Tiles(program.write_back, team))
    else:
        with team.jobs() as tile:
            tiles.compute(tiles.ranges(tile))
    return str(team.module)


def _lag(team: Team, tiles: Tiles, write_back: Tiles) -> None:
    """See `overlap`. Whoever computes the last of three neighbours writes the middle one back."""
    builder = team.builder
    count, band_length, buffer_bytes = (team.next_word() for _ in range(3))
    awaited = team.counters()

    def buffer_of(tile: Any) -> Any:
        """A band's first tile has a buffer of its own, and the others take turns with two."""
        band, place = builder.udiv(tile, band_length), builder.urem(tile, band_length)
        turn = builder.add(builder.and_(place, INDEX(1)), INDEX(1))
        turn = builder.select(builder.icmp_signed("==", place, INDEX(0)), INDEX(0), turn)
        number = builder.add(builder.mul(band, INDEX(TILES_HELD)), turn)
        return team.advance(tiles.addresses[-1], number, buffer_bytes)

    with team.jobs() as band, team.loop(*team.piece(band, band_length, count)) as tile:
        tiles.compute(tiles.ranges(tile), {-1: buffer_of(tile)})
        with team.loop(tile, builder.add(tile, INDEX(3))) as counter:
            is_free = builder.icmp_signed("==", team.count(awaited, counter, -1), INDEX(0))
            with builder.if_then(is_free):
                neighbour = builder.sub(counter, INDEX(1))
                write_back.compute(write_back.ranges(neighbour), {0: buffer_of(neighbour)})
