"""The driver's one error."""


class UnusableError(Exception):
    """The kernel can't be built as the manifest asks. The message is a sentence with the cure."""
