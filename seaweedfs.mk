# The S3 tests against SeaweedFS, which unlike moto checks signatures. It needs micromamba.
# The tests start it on loopback with telemetry off, and stop it: see tests/stores/servers.py.
WEED := .tools/seaweedfs/bin/weed

.PHONY: test-seaweedfs

test-seaweedfs: .venv/.test $(WEED)
	ASYNCTENSOR_TEST_WEED=$(WEED) .venv/bin/python -m pytest -q tests/stores $(ARGS)

$(WEED):
	micromamba create -y -q -p $(CURDIR)/.tools/seaweedfs -c conda-forge seaweedfs
