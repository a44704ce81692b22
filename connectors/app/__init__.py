"""Connectors for the program that embeds a job. They use its state and its checkpoints, and so live in the engine."""

from flowlet.embedding.errors import FeedOverflow, InboxClosed, InboxFull, InboxUnconfirmed, NoReply
from flowlet.embedding.feed import Feed, Subscription
from flowlet.embedding.inbox import Inbox
from flowlet.embedding.replies import Replies

__all__ = [
    "Feed",
    "FeedOverflow",
    "Inbox",
    "InboxClosed",
    "InboxFull",
    "InboxUnconfirmed",
    "NoReply",
    "Replies",
    "Subscription",
]
