"""Data frames, which look like iterables of their rows and are not."""

from .errors import FlowError

# A loop over a frame gives its columns or fails. By package and class, the call that gives its rows.
_ROWS_OF_FRAMES = {
    ("pandas", "DataFrame"): 'to_dict("records")',
    ("polars", "DataFrame"): "to_dicts()",
    ("polars", "LazyFrame"): "collect().to_dicts()",
    ("pyarrow", "Table"): "to_pylist()",
    ("pyarrow", "RecordBatch"): "to_pylist()",
}


def refuse_frame(items: object, taker: str, fix: str) -> None:
    """`fix` has a place for the expression that gives the rows."""
    for cls in type(items).__mro__:
        package = cls.__module__.partition(".")[0]
        if rows := _ROWS_OF_FRAMES.get((package, cls.__name__)):
            raise FlowError(
                f"{taker} cannot take a {package} {cls.__name__}, because a loop over it does not give its rows: "
                + fix.format(f"frame.{rows}")
            )
