"""The heuristics that choose a strategy and its sizes. No kernel imports them."""
