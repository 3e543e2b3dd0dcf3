"""The workstation's half of `make test-floors`: it exports the bundles that the device gets."""

import pytest

from edgeuq.bundle import open_bundle
from tests.audio.conftest import listener_bundle, meter_bundle  # noqa: F401
from tests.decisions.conftest import detector_bundle  # noqa: F401
from tests.deployed import deploy

SHARED = "mlp_bundle text_bundle sampled_everywhere listener_bundle meter_bundle detector_bundle"


@pytest.mark.parametrize("fixture", SHARED.split())
def test_a_shared_bundle_is_exported(fixture, request):
    assert "softmax" in open_bundle(request.getfixturevalue(fixture)).manifest.heads


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_reduced_bundle_is_exported(precision, reduced):
    assert open_bundle(reduced(precision)).manifest.precision == precision


@pytest.mark.parametrize("name", ["classes", "faults"])
def test_a_deployed_bundle_is_exported(name, tmp_path_factory):
    assert open_bundle(deploy(name, tmp_path_factory).bundle).manifest.parts
