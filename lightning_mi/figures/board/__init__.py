"""The small pictures that loggers show during a run."""

from lightning_mi.figures.board.cards import Card, depth_card, draw_cards

__all__ = ["Card", "depth_card", "draw_cards"]
