"""Runs the end-to-end tests, in one real cluster after another. Other arguments go to pytest.

Example: python -m tests.e2e --cluster 1.34 -k restart
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.e2e.plan import NO_CLUSTER, PYTEST, fixtures_by_profile
from tools import image
from tools.cluster import programs, sandbox
from tools.cluster.profiles import PROFILES

LIMIT_SECONDS = 45 * 60  # for one run of pytest
GROUPS = [NO_CLUSTER, *PROFILES]
# Tests without a cluster mostly wait. By file, so that a module's fixtures are made once.
TWO_AT_A_TIME = ["-n2", "--dist=loadfile"]


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.e2e", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--cluster", action="append", choices=GROUPS, help="only this profile")
    parser.add_argument(
        "--install", action="store_true", help="install all that the tests need, and run none"
    )
    return parser.parse_known_args()


def install():
    programs.install_system_packages()
    for profile in PROFILES.values():
        programs.search_path(profile)
    image.base_files()


def build_images(directory):
    """The exit status and the seconds taken. It needs the network, which no cluster has."""
    started = time.monotonic()
    archive = os.environ[image.ARCHIVE_VARIABLE] = f"{directory}/images.tar"
    print("building the images", flush=True)
    try:
        image.build_images(archive)
    except subprocess.SubprocessError as error:
        print(error, file=sys.stderr)
    return int(not os.path.exists(archive)), time.monotonic() - started


def run_without_cluster(argv):
    """The exit status and the seconds taken."""
    environment = {
        **os.environ,
        "PATH": programs.search_path(),
        sandbox.PROFILE_VARIABLE: NO_CLUSTER,
    }
    started = time.monotonic()
    status = subprocess.run(argv, env=environment, timeout=LIMIT_SECONDS).returncode
    return status, time.monotonic() - started


def run_in_cluster(argv, profile, logs):
    """The exit status and the seconds taken, without the wait for another's cluster."""
    environment = sandbox.sandbox_environment(profile, logs / profile.name)
    with sandbox.only_cluster_on_machine():
        started = time.monotonic()
        return sandbox.run_in_sandbox(argv, environment, LIMIT_SECONDS), time.monotonic() - started


def label(name):
    """With someone's own programs, the profile's name is not the release that runs."""
    profile = PROFILES.get(name)
    return f"{name} on 1.{profile.minor}" if profile and profile.programs else name


def main(work):
    options, pytest_args = parse_arguments()
    if options.install:
        return install()
    if missing := sandbox.missing_requirements():
        return f"the end-to-end tests need {', '.join(missing)}"
    logs = Path(tempfile.mkdtemp(prefix="nodeplug-e2e-"))
    fixtures = fixtures_by_profile(pytest_args, Path(work))
    wanted = options.cluster or [each.name for each in PROFILES.values() if each.programs] or GROUPS
    groups = [name for name in GROUPS if name in fixtures and name in wanted]
    if not groups:
        return f"the selected tests run only on: {', '.join(fixtures)}"

    arguments = ["-rfEs", *pytest_args]
    results = {}
    needs_images = any("images" in fixtures[name] for name in groups)
    if needs_images and image.ARCHIVE_VARIABLE not in os.environ:
        results["images"] = build_images(work)
    for name in groups:
        print(f"\ncluster: {label(name)}", flush=True)
        if name == NO_CLUSTER:
            results[name] = run_without_cluster([*PYTEST, *TWO_AT_A_TIME, *arguments])
        else:
            results[name] = run_in_cluster([*PYTEST, *arguments], PROFILES[name], logs)
        if results[name][0] and {"-x", "--exitfirst"} & set(pytest_args):
            break

    print()
    for name, (status, seconds) in results.items():
        print(f"{label(name):<24} {'FAILED' if status else 'passed'} {seconds:5.0f} s")
    print(f"{'in all':<31} {sum(seconds for _, seconds in results.values()):5.0f} s; logs: {logs}")
    return int(any(status for status, _ in results.values()))


try:
    with tempfile.TemporaryDirectory(prefix="nodeplug-e2e-") as work:
        sys.exit(main(work))
except (FileNotFoundError, subprocess.SubprocessError) as error:
    sys.exit(f"the end-to-end tests cannot run: {error}")
