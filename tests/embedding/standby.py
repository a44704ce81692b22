"""A service whose job is not shared, and waits for its state directory."""

import os
from datetime import timedelta

from starlette.applications import Starlette

from tests.embedding.shop import Shop

app = Starlette(lifespan=Shop(os.environ["STANDBY_STATE"], keeping={"lock_timeout": timedelta(hours=1)}).job.lifespan)
