"""Objects to send, in v1 form."""

DRIVER = "example.ai"
# Opaque parameters as kubectl sends them, and last as the official Python client does.
SPELLINGS = {
    "plain": b'{"text":"fast"}',
    "ampersand": rb'{"text":"a?b=1\u0026c=2"}',
    "less-than": rb'{"text":"load \u003c 3"}',
    "small-number": b'{"rate":0.000001}',
    "spaces": b'{"text": "fast"}',
}


def resource_slice(*devices, metadata=None, **spec):
    """A valid slice. A spec field that is given as None is left out."""
    spec = {
        "driver": DRIVER,
        "nodeName": "node-1",
        "pool": pool(),
        "devices": list(devices),
        **spec,
    }
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"generateName": "slice-"} if metadata is None else metadata,
        "spec": {key: value for key, value in spec.items() if value is not None},
    }


def pool(**fields):
    return {"name": "node-1", "generation": 1, "resourceSliceCount": 1, **fields}


def device(name="foo-0", **fields):
    return {"name": name, **fields}


def request(name="main", **exactly):
    return {"name": name, "exactly": {"deviceClassName": "foo", **exactly}}


def claim(metadata=None, **devices):
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": metadata or {"generateName": "claim-"},
        "spec": {"devices": {"requests": [request()], **devices}},
    }


def nested(depth):
    """The shortest JSON object of that depth."""
    return b'{"":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def result(**fields):
    return {"request": "main", "driver": DRIVER, "pool": "node-1", "device": "foo-0", **fields}


def allocated(*results, **status):
    return {"allocation": {"devices": {"results": list(results or [result()])}}, **status}


def device_status(**fields):
    return {"driver": DRIVER, "pool": "node-1", "device": "foo-0", **fields}


def condition(**fields):
    moment = "2025-01-02T03:04:05Z"
    return {"type": "Up", "status": "True", "reason": "Ok", "lastTransitionTime": moment, **fields}
