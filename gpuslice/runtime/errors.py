"""The error that programs report in one line."""


class Failure(Exception):
    """Something that the user can put right. The text names the cause; no traceback is due."""
