"""Build empty stand-ins for the shared libraries that some packages link to and this machine lacks.

    python scripts/empty_libraries.py OUT PACKAGE...

With OUT on LD_LIBRARY_PATH, torch_npu imports without CANN, and a CUDA build of torch without NVIDIA's libraries. Every
function in them does nothing and returns 0. It needs Linux with glibc, and gcc.
"""

import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

OPENED_AT_RUN_TIME = ["libopapi.so"]  # by torch_npu, so ldd does not list it


def main(out: Path, packages: list[Path]) -> None:
    binaries = [file for package in packages for file in package.glob("_C.*.so")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(str(package / "lib") for package in packages)}
    report = subprocess.run(["ldd", "-r", *binaries], env=environment, capture_output=True, text=True).stdout
    symbols = defaultdict(set)  # by version
    for name, version in re.findall(r"undefined symbol: (\w+)(?:, version (\S+))?", report):
        if not re.match("_?Py", name):  # The interpreter brings those.
            symbols[version].add(name)
    out.mkdir(parents=True, exist_ok=True)
    (out / "empty.c").write_text("".join(f"long {name}() {{ return 0; }}\n" for name in set().union(*symbols.values())))
    nodes = [f"{version} {{ global: {'; '.join(names)}; }};\n" for version, names in symbols.items() if version]
    (out / "versions").write_text("".join(nodes) or "{ global: *; };\n")
    subprocess.run(["gcc", "-c", "-fPIC", "empty.c"], cwd=out, check=True)
    for library in {*re.findall(r"(\S+) => not found", report), *OPENED_AT_RUN_TIME}:
        link = ["gcc", "-shared", "-Wl,--version-script=versions", "-o", library, "empty.o"]
        subprocess.run(link, cwd=out, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(find_spec(name).origin).resolve().parent for name in sys.argv[2:]])
