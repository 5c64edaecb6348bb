"""The updates that a graph can hold, and their verification. A hit imports none of this."""
