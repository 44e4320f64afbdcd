"""The examples in the README and under docs/ work. A fragment that cannot run is fenced as `py`."""

import re
import shlex
import sys
import tomllib
import types
from itertools import takewhile
from pathlib import Path

import pytest
import torch
import yaml
from omegaconf import OmegaConf

from srforge import experiment
from srforge.cli.app import _app
from srforge.config import ConfigResolver
from srforge.config.loading import read
from srforge.config.options import Options
from srforge.config.source import Problems
from srforge.config.targets import find_target
from srforge.errors import MissingLibraryError
from srforge.files import write_image
from srforge.metrics import Criterion

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXTERNAL = re.compile(r"(torchmetrics|pyiqa)\.")
# What a criterion cannot be built without: the rest of a config, the user's files or a download.
NEEDS_MORE = re.compile(r"\$\{|_target: my_|LPIPS|DISTS|VGGFeatureLoss|norm\.csv")


def blocks(page, language):
    """Each fenced block, padded so that its line numbers are the page's."""
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield "\n" * text.count("\n", 0, found.start(1)) + found[1]


def pages_with(language):
    pages = [page for page in PAGES if any(blocks(page, language))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pages_with("python")
def test_the_python_of_a_page_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    module = types.ModuleType("documented_example")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # For dataclasses and pickling.
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


@pages_with("sh")
def test_the_commands_of_a_page_take_their_options(page):
    app = _app(own_process=False)
    for block in blocks(page, "sh"):
        for line in re.findall(r"^srforge ((?:\\\n|'[^']*'|.)*)", block, re.MULTILINE):
            words = shlex.split(line.replace("\\\n", ""), comments=True)
            app.parse_args(list(takewhile(lambda word: word not in ("|", ">", "&"), words)))


def object_nodes(tree):
    if isinstance(tree, dict) and "_target" in tree:
        yield tree
    for child in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    ):
        yield from object_nodes(child)


def check_options(node):
    """The target exists and takes these options. Others may come from the rest of a config."""
    if node["_target"].startswith("my_"):
        return
    options, given = Options.of(find_target(node["_target"])), dict(node.get("params") or {})
    for key, value in list(given.items()):
        refers = key in options.parameters and isinstance(value, str) and "${" in value
        adapts = key in ("weight", "name", "aggregate") and EXTERNAL.match(node["_target"])
        if refers or adapts:
            del given[key]
    assert not options.problems(given, supplied=options.required)


@pages_with("yaml")
def test_the_yaml_of_a_page_names_real_things_and_its_criteria_build(page, tmp_path):
    missing = []
    for block in blocks(page, "yaml"):
        if not isinstance(yaml.compose(block), yaml.MappingNode):
            block = "items:" + block
        (tmp_path / page.name).write_text(block, encoding="utf-8")
        config = read(tmp_path / page.name, (), Problems())
        tree = OmegaConf.to_container(config, resolve=False)
        try:
            for node in object_nodes(tree):
                check_options(node)
            for key in tree.keys() & {"loss", "validation_metrics"}:
                if not NEEDS_MORE.search(yaml.safe_dump(tree[key])):
                    assert isinstance(ConfigResolver({key: tree[key]}).get(key), Criterion)
        except MissingLibraryError as error:
            if "pyiqa" not in str(error):
                raise
            missing.append(str(error))
    if missing:
        pytest.skip(missing[0])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_of_a_page_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_page_is_in_the_menu_of_the_site():
    menu = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    listed = {ROOT / "docs" / page for part in menu for pages in part.values() for page in pages}
    assert listed == set(ROOT.glob("docs/**/*.md"))


def test_the_config_for_people_from_basicsr_passes_its_check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pairs = {"DIV2K/HR/0001": "DIV2K/X4/0001x4", "Set5/GTmod12/baby": "Set5/LRbicx4/baby"}
    for hr, lr in pairs.items():
        for name, side in (hr, 192), (lr, 48):
            write_image(f"{name}.png", torch.randint(256, (3, side, side), dtype=torch.uint8))
    _, ours = blocks(ROOT / "docs/from-basicsr.md", "yaml")
    Path("edsr.yaml").write_text(ours, encoding="utf-8")
    experiment.check("edsr.yaml")  # It raises for any problem.
