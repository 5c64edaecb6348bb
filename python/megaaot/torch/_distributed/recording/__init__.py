"""Marks a recording's collectives, and refuses others. A hit imports none of this."""
