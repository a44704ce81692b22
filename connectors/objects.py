"""Object stores, as the engine's remote checkpoints reach them. Importing this needs obstore."""

from flowlet.remote.bucket import Bucket as Bucket
from flowlet.remote.bucket import Version as Version
from flowlet.remote.opening import open_bucket as open_bucket
from flowlet.store.base import RemoteFailure as RemoteFailure
