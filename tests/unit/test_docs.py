"""Keeps the manual in step with the code."""

import re
from dataclasses import fields

import pytest

from snakemake_gpu_executor.compat.required_names import NEWEST, OLDEST
from snakemake_gpu_executor.model.results import FailureCause
from snakemake_gpu_executor.model.settings import flag
from snakemake_gpu_executor.plugin.executor import ExecutorSettings
from snakemake_gpu_executor.schedulers import registry
from snakemake_gpu_executor.schedulers.slurm import dialect
from snakemake_gpu_executor.schedulers.slurm.backend import OFFICIAL_PLUGIN
from tests.harness import ROOT

PATHS = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
PAGES = {path.relative_to(ROOT).as_posix(): path.read_text() for path in PATHS}
MANUAL = "\n".join(PAGES.values())
USERS_MANUAL = "\n".join(text for page, text in PAGES.items() if "/contributing/" not in page)


def test_the_settings_page_has_exactly_the_flags_and_their_help():
    def row(setting):
        metavar = setting.metadata.get("metavar", "").replace("|", r"\|")
        usage = f"{flag(setting.name)} {metavar}".strip()
        return f"| `{usage}` | {setting.metadata['help']} |"

    rows = [line for line in PAGES["docs/settings.md"].splitlines() if line.startswith("| `--")]
    assert sorted(rows) == sorted(map(row, fields(ExecutorSettings)))


def test_every_flag_that_a_page_or_profile_names_exists():
    profiles = "\n".join(path.read_text() for path in ROOT.glob("docs/profiles/*/config.yaml"))
    named = set(re.findall(r"--gpu-[a-z-]*[a-z]", MANUAL))
    named |= {f"--{key}" for key in re.findall(r"gpu-[a-z-]+", profiles)}
    assert named == {flag(setting.name) for setting in fields(ExecutorSettings)}


def test_every_resource_refused_option_and_official_flag_is_documented():
    names = []
    for known in registry.DIALECTS:
        names += known.spellings
        names += known.aliases
    assert [name for name in names if f"`{name}`" not in USERS_MANUAL] == []
    assert [name for name in dialect.REFUSED | dialect.REPLACED if f"`--{name}`" not in PAGES["docs/slurm.md"]] == []
    for theirs, ours in OFFICIAL_PLUGIN.equivalents.items():
        theirs = theirs.removeprefix("slurm_").replace("_", "-")
        assert re.search(f"`{theirs}`.*`{flag(ours)}`", PAGES["docs/migrating.md"])


def test_the_supported_snakemakes_are_those_installed_tested_and_documented():
    assert f"snakemake>={OLDEST}," in (ROOT / "setup.cfg").read_text()
    assert f"SNAKEMAKES ?= {OLDEST}." in (ROOT / "Makefile").read_text()
    assert f"Snakemake {OLDEST} to {NEWEST}" in PAGES["docs/migrating.md"]


def anchor_of(heading):
    """Return the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [anchor_of(heading) for heading in headings]


def test_every_cause_of_failure_is_documented():
    assert [cause for cause in FailureCause if f"`{cause}`" not in PAGES["docs/contributing/formats.md"]] == []


def test_every_source_file_that_the_manual_or_a_comment_names_exists():
    package = ROOT / "snakemake_gpu_executor"
    packages = "|".join(path.parent.name for path in package.glob("*/__init__.py"))
    text = MANUAL + "".join(path.read_text() for path in package.rglob("*.py"))
    named = set(re.findall(rf"(?<![\w/])(?:{packages})/[\w/]+\.py", text))
    assert len(named) > 20
    assert [name for name in named if not (package / name).exists()] == []
