from tests.browser import browser, page
from tests.cli.conftest import project

__all__ = ["browser", "page", "project"]
