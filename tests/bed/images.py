"""Builds the bed's container images. They are tiny, because every container has this machine's /usr and Python."""

import hashlib
import io
import json
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

HERE = Path(__file__).parent
VERSION = f"python{sys.version_info.major}.{sys.version_info.minor}"
SYSTEM_FOLDERS = {name: f"usr/{name}" for name in ["bin", "sbin", "lib", "lib64"]}


def image(name, entries, config):
    """Returns the image `localhost/NAME:bed` as an archive for containerd. Its one layer holds `entries`."""
    layer = _archive(entries)
    rootfs = {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]}
    described = {"architecture": "amd64", "os": "linux", "config": config, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": [f"localhost/{name}:bed"], "Layers": ["layer.tar"]}]
    files = {
        "layer.tar": layer,
        "config.json": json.dumps(described).encode(),
        "manifest.json": json.dumps(manifest).encode(),
    }
    return _archive(files)


def usual_image(certificate):
    """Returns the image that most tests use. It has every package of the tests' own environment."""
    python, packages = _fastest_python(), f"opt/venv/lib/{VERSION}/site-packages"
    start_up = f"import site, tuning; site.addsitedir({sysconfig.get_path('purelib')!r})\n"
    entries = {
        **_system(certificate, "ray:x:1000:0::/home/ray:/bin/bash"),
        "home/ray": None,
        # Without this file Ray queries cloud metadata addresses, even with usage stats off.
        "home/ray/ray_bootstrap_config.yaml": b"{}\n",
        "opt/venv/pyvenv.cfg": f"home = {python.parent}\ninclude-system-site-packages = false\n".encode(),
        "opt/venv/bin/python": str(python),
        "opt/venv/bin/python3": str(python),
        "opt/venv/bin/activate": b"export VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH\n",
        "opt/venv/bin/ray": b"#!/opt/venv/bin/python\n" + (HERE / "lean_ray.py").read_bytes(),
        f"{packages}/bed.pth": start_up.encode(),
        f"{packages}/tuning.py": (HERE.parent / "startup/sitecustomize.py").read_bytes(),
    }
    env = [
        f"PATH=/opt/venv/bin:{sys.prefix}/bin:/usr/bin:/usr/sbin",
        "HOME=/home/ray",
        "RAY_USAGE_STATS_ENABLED=0",
        "RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:1/",
    ]
    return image("ray", entries, {"Env": env, "Cmd": ["bash"]})


def image_like_the_default(certificate, packages, has_python=False, name="python3"):
    """Returns an image shaped like the AKS sample's, which is built on Azure Linux's Python image.

    Its Python is no virtual environment, and is called only `python3`, unless it `has_python`. Its site-packages is
    the read-only folder `packages`. Its user is given by name, and id 1000 has no name.
    """
    standard_library = Path(sysconfig.get_path("stdlib"))
    modules = [path for path in standard_library.iterdir() if not path.name.endswith("-packages")]
    ray = b"#!/opt/python/bin/python3\nfrom ray.scripts.scripts import main\nraise SystemExit(main())\n"
    entries = {
        **_system(certificate, "nonroot:x:65532:65532::/home/nonroot:/bin/false"),
        # A copy, since Python finds its libraries from where its real file is.
        "opt/python/bin/python3": Path(sys.executable).read_bytes(),
        **({"opt/python/bin/python": "python3"} if has_python else {}),
        "opt/python/bin/ray": ray,
        **{f"opt/python/lib/{path.name}": str(path) for path in standard_library.parent.glob("libpython*")},
        **{f"opt/python/lib/{VERSION}/{path.name}": str(path) for path in modules},
        # Debian's Python looks for the second name.
        **{f"opt/python/lib/{VERSION}/{kind}-packages": str(packages) for kind in ("site", "dist")},
    }
    return image(name, entries, {"Env": ["PATH=/opt/python/bin:/usr/bin:/usr/sbin"], "User": "nonroot:nonroot"})


def _fastest_python():
    """Debian's build is optimised, and one from pyenv is not. It can load this environment if the versions agree."""
    debians = Path("/usr/bin", VERSION)
    if debians.exists() and subprocess.run([debians, "-Sc", "import sqlite3, venv"], check=False).returncode == 0:
        return debians
    return Path(sys.executable).resolve()


def _system(certificate, user):
    return {
        **dict.fromkeys(["usr", "etc", "home", "tmp"]),
        **SYSTEM_FOLDERS,
        "etc/passwd": f"root:x:0:0::/home/ray:/bin/bash\n{user}\n".encode(),
        "etc/group": b"root:x:0:\nnonroot:x:65532:\n",
        "etc/nsswitch.conf": b"hosts: files dns\n",
        # obstore builds no client without a trusted certificate, even for plain HTTP.
        "etc/ssl/certs/ca-certificates.crt": certificate,
    }


def _archive(entries):
    """Returns a tar of files (bytes), symlinks (str) and folders (None)."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, entry in entries.items():
            info = tarfile.TarInfo(name)
            info.mode = 0o1777 if name in {"tmp", "home/ray"} else 0o755
            if isinstance(entry, bytes):
                info.size = len(entry)
                tar.addfile(info, io.BytesIO(entry))
            else:
                info.type = tarfile.SYMTYPE if entry else tarfile.DIRTYPE
                info.linkname = entry or ""
                tar.addfile(info)
    return out.getvalue()
