"""Connectors for the program that embeds a job."""

from .errors import FeedOverflow, InboxClosed, InboxFull, InboxUnconfirmed
from .feed import Feed, Subscription
from .inbox import Inbox

__all__ = ["Feed", "FeedOverflow", "Inbox", "InboxClosed", "InboxFull", "InboxUnconfirmed", "Subscription"]
