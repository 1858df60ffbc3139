"""Run CMSIS-NN's own unit tests on jqsim's vectors: python tests/cmsis_nn/unit_tests.py CMSIS_NN BUILD CORPUS [SEED]

CMSIS_NN is a checkout, and BUILD what build.sh made of it. Each build of the library gets the vectors of both
targets, and the tests that fail on its own are named.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import plans

UNITY = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern int failed;
#define TEST_ASSERT_TRUE(x) (failed |= !(x))
#define TEST_ASSERT_EQUAL(a, b) (failed |= (a) != (b))
#define TEST_ASSERT_GREATER_THAN(a, b) (failed |= (a) >= (b))
#define TEST_ASSERT_NOT_NULL(x) (failed |= !(x))
"""
BUILDS = ("cmsis-nn", "cmsis-nn-single")


def failures(library, build, source, folder):
    """The names of the file's tests, and of those that fail."""
    names = re.findall(r"^void (\w+)\(void\)", source.read_text(), re.MULTILINE)
    calls = "".join(f'failed = 0; {name}(); if (failed) printf("\\nFAILED {name}\\n");' for name in names)
    (folder / "main.c").write_text(f'int failed;\n#include "{source}"\nint main(void) {{ {calls} }}\n')
    flags = ["-w", "-O1", f"-I{library}/Include", f"-I{folder}", "-o", folder / "main"]
    subprocess.run(["gcc", folder / "main.c", *build.glob("*.o"), *flags], check=True)
    printed = subprocess.run([folder / "main"], check=True, capture_output=True, text=True).stdout
    return names, re.findall(r"^FAILED (\w+)", printed, re.MULTILINE)


def main(library, builds, corpus, seed="0"):
    library, builds, corpus = Path(library), Path(builds), Path(corpus)
    for target in BUILDS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            cases = shutil.copytree(library / "Tests/UnitTest/TestCases", folder / "TestCases")
            (folder / "unity.h").write_text(UNITY)
            plan = json.loads(plans.own_plan(corpus).read_text()) + plans.older_plan(corpus)
            (folder / "plan.json").write_text(json.dumps(plan))
            command = ["vectors", folder / "plan.json", "--out", cases / "TestData", "--target", target, "--seed", seed]
            subprocess.run([sys.executable, "-m", "jqsim", *command], check=True, capture_output=True)
            suites = [
                s for s in sorted(cases.glob("test_arm_*/*.c")) if not re.search(r"_f16|_f32|ds_cnn|svdf", s.name)
            ]
            for build in BUILDS:
                results = [failures(library, builds / build, suite, folder) for suite in suites]
                names, failed = ([name for result in results for name in result[i]] for i in (0, 1))
                print(f"{target} vectors on {build}: {len(failed)} of {len(names)} tests fail")
                for name in failed * (build == target):
                    print(" ", name)


if __name__ == "__main__":
    main(*sys.argv[1:])
