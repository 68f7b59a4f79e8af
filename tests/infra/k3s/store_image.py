"""The built-in store's image, for the bed."""

import os
import shutil
import subprocess
import sys

from tests.bed.fixtures import CACHE
from tests.infra.platforms import ROOT
from tests.programs import conda_program


def store_image(bed):
    """SeaweedFS's own image cannot be pulled here. This one has the same release, sh and curl, and is on node1."""
    shutil.copy(conda_program("weed", "seaweedfs"), bed.mounted)
    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    build = f"from tests.bed.assets import image; image('weed', {links}, {{'Env': ['PATH={bed.mounted}:/usr/bin']}})"
    environ = os.environ | {"BED": str(CACHE), "BED_STATE": str(bed.state)}
    subprocess.run([sys.executable, "-c", build], cwd=ROOT, env=environ, check=True)
    node = ["nsenter", "--mount", "--target", (bed.state / "pid/node1").read_text().strip()]
    load = [CACHE / "deb/usr/bin/ctr", "-n", "k8s.io", "images", "import", bed.state / "images/weed.tar"]
    subprocess.run([*node, *load], check=True, capture_output=True)
    return "localhost/weed:bed"
