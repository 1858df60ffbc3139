"""Compile a header that jqsim wrote."""

import subprocess
from pathlib import Path


def c_program(header, body):
    """What a C++ program with this `main` prints. The header must be valid C as well."""
    Path("main.cc").write_text(f'#include <cstdio>\n#include "{header}"\n{body}')
    strict = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run(["gcc", "-std=c11", *strict, "-fsyntax-only", "-xc", header], check=True)
    subprocess.run(["g++", "-std=c++11", *strict, "main.cc", "-o", "main"], check=True)
    return subprocess.run(["./main"], check=True, capture_output=True).stdout
