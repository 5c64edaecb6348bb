"""One exception for each of the C library's statuses."""


class Error(RuntimeError):
    """The base of all that megaaot raises. The message says what to do."""


class UsageError(Error):
    """The call is wrong, or the step can't be recorded faithfully."""


class MissError(Error):
    """No cache holds the bundle, and recording is forbidden."""


class CorruptError(Error):
    """The stored bundle is damaged or untrusted."""


class MachineError(Error):
    """The machine is at fault: no driver, no memory, a cache that can't be read."""


BY_STATUS: dict[int, type[Error]] = {2: UsageError, 3: MissError, 4: CorruptError}
