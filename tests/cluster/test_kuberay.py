"""The manifest in docs/operations/ray.md, against the schema that KubeRay installs."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from flowlet.cli.run import run
from tests.java import CACHE, skip_unless_ci

pytestmark = pytest.mark.soak

OPERATOR = "github.com/ray-project/kuberay/ray-operator@v1.5.0"
PAGE = Path(__file__).parents[2] / "docs/operations/ray.md"


def fetch_definition():
    if shutil.which("go") is None:
        skip_unless_ci("KubeRay's schema comes with its Go module: install Go")
    environment = os.environ | {"GOMODCACHE": str(CACHE / "kuberay")}
    command = ["go", "mod", "download", "-modcacherw", "-json", OPERATOR]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return Path(json.loads(done.stdout)["Dir"], "config", "crd", "bases", "ray.io_rayjobs.yaml").read_text()


def strict(schema):
    """Kubernetes drops or refuses a field that the schema does not name, and JSON Schema allows it."""
    if "properties" in schema:
        fields = {name: strict(each) for name, each in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    return schema | {"items": strict(schema["items"])} if "items" in schema else schema


def test_the_manifest_fits_kuberays_schema_and_the_command_line():
    yaml, jsonschema = pytest.importorskip("yaml"), pytest.importorskip("jsonschema")  # They come with Ray.
    [text] = re.findall(r"^```yaml\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    manifest, definition = yaml.safe_load(text), yaml.safe_load(fetch_definition())["spec"]
    assert manifest["kind"] == definition["names"]["kind"]
    versions = {f"{definition['group']}/{each['name']}": each for each in definition["versions"] if each["served"]}
    validator = jsonschema.Draft4Validator(strict(versions[manifest["apiVersion"]]["schema"]["openAPIV3Schema"]))
    validator.validate(manifest)
    for right, wrong in [("image:", "imag:"), ("replicas: 4", "replicas: four"), ('num-cpus: "0"', "num-cpus: 0")]:
        assert not validator.is_valid(yaml.safe_load(text.replace(right, wrong)))

    program, command, *arguments = shlex.split(manifest["spec"]["entrypoint"])
    assert (program, command, run.make_context(command, arguments).params["ray"]) == ("flowlet", "run", "auto")
