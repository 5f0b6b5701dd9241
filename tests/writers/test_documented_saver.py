"""The saver of docs/internals/extending.md passes the contract, with the adapter that the page gives it."""

import re

from tests.support import ROOT

page = (ROOT / "docs/internals/extending.md").read_text()
saver, test = re.findall(r"^```\w+\n# \S+epochs\.py\n(.*?)^```", page, re.M | re.S)
exec(saver + test.replace("from asynctensor.integrations.epochs import EpochSaver", ""))
