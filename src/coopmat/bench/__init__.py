"""Checks each result, then races it against a peer in the same process."""
