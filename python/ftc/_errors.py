"""What ftc raises, and what it warns with."""


class Error(Exception):
    """A problem with the spec, the model, the data or the machine.

    `place` is a file with its line or record, and `field` is the spec's field at fault.
    """

    def __init__(
        self, cause: str, remedy: str, place: str | None = None, field: str | None = None, text: str | None = None
    ) -> None:
        super().__init__(cause, remedy, place, field, text)
        self.cause = cause
        self.remedy = remedy
        self.place = place
        self.field = field
        self._text = text or f"{cause}\n  help: {remedy}"

    def __str__(self) -> str:
        return self._text


class JobWarning(UserWarning):
    """A problem that does not end the work, such as records that were cut."""
