"""What ftc raises, and what it warns with."""

# The library words its remedies for the command, or for Rust.
_IN_PYTHON = {
    "`--overwrite`": "`overwrite=True`",
    "`--resume`": "`resume=True`",
    "`--base`": "`base=True`",
    "`--no-data`": "`no_data=True`",
    "`--onto original`": "`onto_original`",
    "`--gguf f16`": '`gguf="f16"`',
    "`--gguf bf16`": '`gguf="bf16"`',
    "`ftc run`": "`train()`",
    "`RunOptions::reward`": "`rewards=`",
    '`Setting::ron("Name")`': "`ftc.Name(…)`",
}


def _in_python(text: str) -> str:
    for theirs, ours in _IN_PYTHON.items():
        text = text.replace(theirs, ours)
    return text


class Error(Exception):
    """A problem with the spec, the model, the data or the machine.

    `place` is a file with its line or record, and `field` is the spec's field at fault.
    """

    def __init__(
        self, cause: str, remedy: str, place: str | None = None, field: str | None = None, text: str | None = None
    ) -> None:
        cause, remedy, text = _in_python(cause), _in_python(remedy), text and _in_python(text)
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
