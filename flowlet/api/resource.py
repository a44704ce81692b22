"""Something that user functions share for the life of a job, such as a pool or an HTTP client."""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Generic

from flowlet.core.errors import FlowError, FlowletError, JobError, brief, message_of, type_name
from flowlet.core.typevars import T_co


class Resource(Generic[T_co]):
    """What `flow.resource` returns."""

    def __init__(self, factory: Callable[[], AbstractAsyncContextManager[T_co]]) -> None:
        if isinstance(factory, AbstractAsyncContextManager) or not callable(factory):
            raise FlowError(
                f"resource needs a function that makes an async context manager, not {brief(factory)}: "
                "write flow.resource(lambda: ...), so that every start gets a new one"
            )
        self._factory = factory
        self._name = getattr(factory, "__qualname__", None) or brief(factory)
        self._claimed = False
        self._entered: tuple[T_co] | None = None

    @property
    def value(self) -> T_co:
        """What entering the context manager gave."""
        if self._entered is None:
            raise JobError(f"{self!r} is open only while its job runs: read `.value` inside the step's function")
        return self._entered[0]

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[None]:
        if self._claimed:
            raise JobError(f"{self!r} is in use by another job: build a flow for each job that runs at once")
        self._claimed = True
        try:
            async with AsyncExitStack() as stack:
                try:
                    self._entered = (await stack.enter_async_context(self._make()),)
                except FlowletError:
                    raise
                except Exception as error:
                    problem = f"{type(error).__name__}: {message_of(error)}"
                    raise JobError(f"{self!r} could not be entered: {problem}") from error
                yield
        finally:
            self._claimed, self._entered = False, None

    def _make(self) -> AbstractAsyncContextManager[T_co]:
        manager: object = self._factory()
        if isinstance(manager, AbstractAsyncContextManager):
            return manager
        if isinstance(manager, Coroutine):
            manager.close()
        raise FlowError(
            f"{self!r} made a {type_name(manager)}, not an async context manager: "
            "use a function with @contextlib.asynccontextmanager that yields the value"
        )

    def __repr__(self) -> str:
        return f"<Resource {self._name}>"
