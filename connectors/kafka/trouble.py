"""Which of Kafka's errors may pass."""

import asyncio
from collections.abc import Awaitable, Iterable

from aiokafka import errors

from flowlet import ConnectorError

from ..outages import Outage
from ..typevars import R
from ..waiting import cancel_all

# How long a start waits for a leader or a coordinator, which a new cluster elects on first use.
START_PATIENCE_SECONDS = 10.0

_DENIED = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.TransactionalIdAuthorizationFailed,
)
_HOPELESS = (errors.InvalidTransactionTimeout, errors.UnsupportedVersionError, errors.InvalidGroupIdError)


class Trouble(Outage):
    """It may pass. `code` is Kafka's, if Kafka answered."""


class Refusal(Trouble):
    """It passes only when someone changes a setting, and each try leaves aborted messages in the log."""

    longest_pause_seconds = 60.0


class TokenTrouble(Trouble):
    """There is no OAuth token that Kafka accepts."""


def check(code: int, action: str) -> None:
    """Raises for an error code in Kafka's answer to a request to do `action`."""
    if not code:
        return
    kind = errors.for_code(code)
    name = kind.message if kind.errno == code else f"error {code}"
    if kind in _DENIED:
        raise ConnectorError(f"Kafka does not allow this user to {action} ({name}): grant it in the ACLs")
    if kind in _HOPELESS:
        raise ConnectorError(f"Kafka refuses to {action} ({name})")
    raise Trouble(f"Kafka could not {action} ({name})", code)


async def first(calls: Iterable[Awaitable[R]]) -> R:
    """The result of the first call to succeed. The others have ended when it returns."""
    tasks, troubles = [asyncio.ensure_future(call) for call in calls], []
    try:
        for outcome in asyncio.as_completed(tasks):
            try:
                return await outcome
            except Trouble as trouble:
                troubles.append(trouble)
        raise combined(troubles) from troubles[0]
    finally:
        await cancel_all(tasks)


def combined(troubles: list[Trouble]) -> Trouble:
    """A bad token is bad for every broker, and so is the cause that matters."""
    of_token = next((each for each in troubles if isinstance(each, TokenTrouble)), None)
    return TokenTrouble(str(of_token)) if of_token else Trouble("; ".join(map(str, troubles[:3])))
