"""The workgroup-level language: tiles, products and pipelines. Everything in `__all__` is also `coopmat.<name>`."""

from coopmat.tiles.dot.dispatch import dot
from coopmat.tiles.order import blocks
from coopmat.tiles.pipelines import pipeline
from coopmat.tiles.tile import Tile

__all__ = ["Tile", "blocks", "dot", "pipeline"]
