import json

import pytest
import yaml
from click.testing import CliRunner

from nodeplug.cli.main import main
from tests.kubelet.scheduler.manifests import DRIVER, claim, opaque, pod, request, template, thing


@pytest.fixture
def try_(tmp_path):
    def run(*files, flags=("--api=dra",)):
        arguments = ["try", "tests.kubelet.scheduler.manifests:Gpus", *flags]
        for number, objects in enumerate(files):
            (path := tmp_path / f"{number}.yaml").write_text(yaml.safe_dump_all(objects))
            arguments += ["--manifest", str(path)]
        return CliRunner().invoke(main, arguments)

    return run


def environments(result):
    pods = json.loads(result.stdout)["pods"]
    return {pod["name"]: [each["env"] for each in pod["containers"]] for pod in pods}


JSON = ("--api=dra", "--json")


def test_each_container_of_each_pod_is_shown(try_):
    first = {"initContainers": [{"name": "first"}]}
    result = try_(
        [template(request(), config=[opaque("fast")])],
        [pod("a", template="t", **first), pod("b", template="t")],
    )
    assert result.exit_code == 0, result.output
    assert "Pod default/a: first gets no device" in result.stdout
    assert "MODE_1=fast" in result.stdout.partition("Pod default/b: main gets")[2]


def test_each_claim_without_a_pod_is_tried_alone(try_):
    result = try_([claim(request(count=4)), template(request(count=2))], flags=JSON)
    counts = {name: len(env) for name, [env] in environments(result).items()}
    assert (result.exit_code, counts) == (0, {"for-c": 4, "for-t": 2})


def test_a_class_alone_is_tried_with_one_device(try_):
    result = try_([thing("DeviceClass", "gpu", {"config": [opaque("fast")]})], flags=JSON)
    assert environments(result) == {"for-gpu": [{"MODE_0": "fast"}]}


def test_a_pod_that_does_not_fit_says_why_and_the_others_run(try_):
    objects = [template(request(count=3)), pod("a", template="t"), pod("b", template="t"), pod("c")]
    result = try_(objects, flags=JSON)
    pods = {each["name"]: each for each in json.loads(result.stdout)["pods"]}
    assert {name: each["reason"] for name, each in pods.items()} == {
        "a": "",
        "b": "Unschedulable",
        "c": "",
    }
    assert result.exit_code == 1
    assert "needs 3 devices, but 1 of 4 are not in use" in result.stderr


def test_a_device_plugin_runs_a_manifest_too(try_):
    result = try_([pod(limits={f"{DRIVER}/gpu": 2})], flags=["--json"])
    assert [len(env) for env in environments(result)["p"]] == [2]


@pytest.mark.parametrize(
    ("objects", "flags", "said"),
    [
        ([claim(request())], [], "add --api dra"),
        ([thing("Namespace", "a", None, "v1")], [], "has no pod, claim or class"),
        ([thing("Secret", "a", None, "v1")], [], "the kind Secret is not modelled"),
        ([pod()], ["--device-metadata"], "only a claim can carry --device-metadata"),
        ([pod()], ["--resource=gpu"], "--manifest replaces --resource"),
    ],
)
def test_refusals(try_, objects, flags, said):
    result = try_(objects, flags=flags)
    assert result.exit_code != 0
    assert said in result.stderr
