"""The error that is shown to users."""


class GpuError(Exception):
    """A problem that the user can fix. The message names the cause and the fix."""
