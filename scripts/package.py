"""Packs the two executables as an archive, and with the Python package as a wheel.

`cargo xtask dist` runs it, and pip uses it as the build back end. It needs only the standard library.
"""

import base64
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LICENCES = [ROOT / "LICENSE-APACHE", ROOT / "LICENSE-MIT"]
SUMMARY = "Converts PyTorch transformer checkpoints to ONNX and proves the result"


def version() -> str:
    return str(re.findall(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[0])


def executables(folder: Path) -> list[Path]:
    return [folder / (name + (".exe" if os.name == "nt" else "")) for name in ("lockstep", "lockstep-torch")]


def package_files() -> list[Path]:
    package = ROOT / "python" / "lockstep"
    return [*sorted(package.glob("*.py")), package / "py.typed"]


def platform_tag() -> str:
    """The executables need the C library that they were built on, and libtorch needs macOS 14."""
    machine = platform.machine().lower()
    tags = {"Windows": f"win_{machine}", "Darwin": f"macosx_14_0_{machine}"}
    return tags.get(platform.system(), f"manylinux_{platform.libc_ver()[1].replace('.', '_')}_{machine}")


def write_wheel(built: Path, out: Path) -> Path:
    name, tag = f"lockstep_onnx-{version()}", f"py3-none-{platform_tag()}"
    fields = {"Metadata-Version": "2.4", "Name": "lockstep-onnx", "Version": version(), "Summary": SUMMARY}
    fields |= {"Requires-Python": ">=3.10"}
    fields |= {"License-Expression": "MIT OR Apache-2.0", "Description-Content-Type": "text/markdown"}
    metadata = "".join(f"{key}: {value}\n" for key, value in fields.items()) + "\n"
    files = {f"{name}.data/scripts/{path.name}": path.read_bytes() for path in executables(built)}
    files |= {f"lockstep/{path.name}": path.read_bytes() for path in package_files()}
    files |= {f"{name}.dist-info/licenses/{path.name}": path.read_bytes() for path in LICENCES}
    files[f"{name}.dist-info/METADATA"] = metadata.encode() + (ROOT / "README.md").read_bytes()
    files[f"{name}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n".encode()

    digests = {path: base64.urlsafe_b64encode(hashlib.sha256(data).digest()) for path, data in files.items()}
    record = [f"{path},sha256={digest.decode().rstrip('=')},{len(files[path])}" for path, digest in digests.items()]
    files[f"{name}.dist-info/RECORD"] = "\n".join([*record, f"{name}.dist-info/RECORD,,\n"]).encode()
    wheel = out / f"{name}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (0o100755 if "/scripts/" in path else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


def write_archive(built: Path, out: Path) -> Path:
    name = f"lockstep-{version()}-{platform.system()}-{platform.machine()}".lower()
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "docs", Path(scratch, name, "docs"))
        for path in [*executables(built), *LICENCES, ROOT / "README.md"]:
            shutil.copy(path, Path(scratch, name))
        return Path(shutil.make_archive(str(out / name), "zip" if os.name == "nt" else "gztar", scratch, name))


def build_wheel(wheel_directory: str, config_settings: object = None, metadata_directory: object = None) -> str:
    """pip's hook."""
    # pip hides itself from a build through these, and the build fetches libtorch with pip.
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONNOUSERSITE")}
    build = subprocess.run(["cargo", "xtask", "build"], cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE)
    return write_wheel(Path(os.fsdecode(build.stdout.strip())).parent, Path(wheel_directory)).name


def main(built: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for package in (write_archive(built, out), write_wheel(built, out)):
        print(f"{package} ({package.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
