"""megaaot_bundle, from examples/bazel as a workspace of its own."""

import hashlib
import json
import shutil

import pytest

STAND_INS = {"rules_cc": "rules_cc", "bazel_skylib": "skylib", "rules_python": "rules_python"}


class Workspace:
    def __init__(self, outside, directory, tree, toolkit):
        self.outside, self.directory = outside, directory
        shutil.copytree(outside.top / "examples/bazel", directory, symlinks=True)
        self.edit("WORKSPACE", "/opt/megaaot", str(tree))
        self.edit("WORKSPACE", 'path = "/usr/local/cuda"', toolkit)

    def edit(self, name, old, new):
        text = (self.directory / name).read_text()
        assert old in text
        (self.directory / name).write_text(text.replace(old, new))

    def bazel(self, *words, code=0, **env):
        prefix, stand_ins = self.outside.prefix, self.outside.top / "third_party/bazel"
        (install_base,) = [path for path in prefix.glob("share/bazel/install/*") if path.is_dir()]
        start = [prefix / "bin/bazel-real", "--ignore_all_rc_files", "--max_idle_secs=300"]
        start += [f"--install_base={install_base}", f"--output_user_root={self.directory}.bazel"]
        options = ["--noenable_bzlmod", f"--disk_cache={self.directory.parent}/cache"]
        # The sandbox hides /tmp, where the checkout and its toolkit may be.
        options += [f"--sandbox_add_mount_pair={prefix}"]
        options += [f"--override_repository={n}={stand_ins / p}" for n, p in STAND_INS.items()]
        words = words if words == ("shutdown",) else (words[0], *options, *words[1:])
        env["JAVA_HOME"] = prefix / "lib/jvm"
        return self.outside(*start, *words, cwd=self.directory, code=code, **env)

    def outputs(self):
        built = self.directory / "bazel-bin"
        files = [built / "scale.lock", *built.glob("scale.shared/**/*.mdb")]
        return {str(file.relative_to(built)): file.read_bytes() for file in files}


@pytest.fixture
def workspace(outside, tree):
    made = []

    def make(name, toolkit=None, tree=tree):
        toolkit = toolkit or f'path = "{outside.prefix}"'
        made.append(Workspace(outside, outside.directory / name, tree, toolkit))
        return made[-1]

    yield make
    for one in made:
        one.bazel("shutdown")


def run_as_an_executor(outside, workspace, directory):
    """Runs each action in a directory that has copies of its inputs and nothing else."""
    query = ("aquery", "mnemonic(MegaaotBuild, //:scale)", "--output=jsonproto")
    graph = json.loads(workspace.bazel(*query).stdout)
    fragments = {one["id"]: one for one in graph["pathFragments"]}
    sets = {one["id"]: one for one in graph["depSetOfFiles"]}

    def path(fragment):
        parent = fragments[fragment].get("parentId")
        return (path(parent) + "/" if parent else "") + fragments[fragment]["label"]

    def members(ids):
        for one in map(sets.get, ids):
            yield from one.get("directArtifactIds", [])
            yield from members(one.get("transitiveDepSetIds", []))

    paths = {one["id"]: path(one["pathFragmentId"]) for one in graph["artifacts"]}
    root = workspace.directory / f"bazel-{workspace.directory.name}"
    for action in graph["actions"]:
        for name in {paths[one] for one in members(action["inputDepSetIds"])}:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            copy = shutil.copytree if (root / name).is_dir() else shutil.copy
            copy(root / name, directory / name)
        env = [f"{one['key']}={one['value']}" for one in action["environmentVariables"]]
        outside("env", "-i", *env, *action["arguments"], cwd=directory)
        for name in (paths[one] for one in action["outputIds"]):
            outside("diff", "-r", root / name, directory / name)
        outside("chmod", "-R", "u+w", directory)
        shutil.rmtree(directory)
    return len(graph["actions"])


def test_a_workspace_builds_and_publishes(outside, workspace, tree):
    first = workspace("first")
    first.bazel("build", "//:scale")
    built = first.outputs()
    assert len(built) == 1 + 4
    assert run_as_an_executor(outside, first, outside.directory / "executor") == 3

    command, key = tree / "bin/megaaot", first.directory / "ci.key"
    outside(command, "keygen", key)
    outside.env["MEGAAOT_TRUSTED_KEYS"] = f"{key}.pub"
    first.bazel("run", "//:scale.publish", "--", "--shared=../published", "--sign=ci.key")
    fetched = outside(
        command, "fetch", "first/bazel-bin/scale.lock", "--shared=published", "--json"
    )
    bundles = json.loads(fetched.stdout)["bundles"]
    assert {(one["arch"], one["dims"]["count"], one["status"]) for one in bundles} == {
        (arch, count, "fetched") for arch in ("sm_80", "sm_90") for count in (1024, 4096)
    }

    # Another checkout, with megaaot and the toolkit elsewhere, shares the cache.
    (outside.directory / "cuda").symlink_to(outside.prefix)
    elsewhere = shutil.copytree(tree / "share", outside.directory / "elsewhere/share").parent
    second = workspace("second", 'path = "../cuda"', elsewhere)
    assert "3 disk cache hit" in second.bazel("build", "//:scale").stderr
    assert second.outputs() == built

    # A header must be listed, also with no sandbox, and may be generated.
    first.edit("scale.cu", "#include <cuda_bf16.h>", '#include "types.cuh"')
    (first.directory / "types.cuh").write_text("#include <cuda_bf16.h>\n")
    assert "types.cuh" in first.bazel("build", "//:scale", "--spawn_strategy=local", code=1).stderr
    (first.directory / "types.cuh").rename(first.directory / "types.txt")
    generate = (
        'genrule(name = "types", srcs = ["types.txt"], outs = ["types.cuh"], cmd = "cp $< $@")'
    )
    first.edit("BUILD", "megaaot_bundle(", f"{generate}\nmegaaot_bundle(")
    first.edit("BUILD", '["scale.cu"]', '["scale.cu", ":types"]')
    first.edit("BUILD", "shards = 2", "shards = 5")
    first.bazel("build", "//:scale")
    assert len(first.outputs()) == 1 + 4
    assert first.outputs().keys() != built.keys()


def test_the_toolkit_can_be_nvidias_wheels(outside, workspace):
    pip = (outside.prefix / "bin/python", "-m", "pip")
    outside(*pip, "download", "-d", "wheels", "cuda-toolkit[cccl,cudart,nvcc,nvrtc]==12.8.1")
    wheels = {
        file.as_uri(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in (outside.directory / "wheels").glob("nvidia*.whl")
    }
    one = workspace("wheels12", f"wheels = {wheels}")
    one.bazel("build", "//:scale")
    assert len(one.outputs()) == 1 + 4
