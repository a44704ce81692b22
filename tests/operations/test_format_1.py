import gzip
import pickletools

import pytest

from flowlet import Checkpoints
from flowlet.checkpoint.manifest import pending_output, read_manifest, unfinished_in
from flowlet.store import addresses
from flowlet.store.image import open_image
from tests.operations.format_1 import FOLDER, program


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "state.mdb").write_bytes(gzip.decompress((FOLDER / "state.mdb.gz").read_bytes()))
    return tmp_path


async def test_it_resumes_and_gives_the_output_of_a_run_that_never_stopped(directory):
    flow, ledger = program(stuck=False)
    await flow.run(checkpoints=Checkpoints(directory))
    assert sorted(ledger.lines) == (FOLDER / "expected.txt").read_text().splitlines()


def test_it_has_something_of_everything(directory):
    with open_image(directory) as image:
        manifest = read_manifest(image)
        sections = {address[5:6] for address, _ in image.scan() if address.startswith(b"s")}
    assert manifest["format"] == 1
    assert (
        manifest["channels"]
        and unfinished_in(manifest["steps"]["async"])
        and pending_output(manifest["steps"]["ledger"])
    )
    assert sections >= {addresses.COLD, addresses.JOURNAL, addresses.MEMO, addresses.POSITION}


def test_its_pickles_name_no_module_that_is_free_to_move(directory):
    with open_image(directory) as image:
        pickles = [value for address, value in image.scan() if address != addresses.MANIFEST]
    texts = {text for data in pickles for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("flowlet.")} == {"flowlet.state.classes"}
