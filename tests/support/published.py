"""The corpus's published models, and inputs for them."""

import json

import numpy as np

from jqsim.engine.model import contents


def on_litert(corpus):
    models = json.loads((corpus / "models/manifest.json").read_text())["models"]
    return [name for name, facts in models.items() if "litert-xnnpack" in facts["runs_on"]]


def exact_layers(model):
    """All layers but the float roots that XNNPACK only estimates."""
    graph, program = contents(model).graph, contents(model).program
    estimated = {node.output for node in graph.nodes if program.kernel(node).name == "estimate"}
    return [index for index in graph.layers if index not in estimated]


def inputs(corpus, name, port):
    """Random codes, the corpus's samples, and for a colour model its photograph of a person."""
    folder, limits = corpus / "models/inputs", np.iinfo(port.dtype)
    count = 1 if np.prod(port.shape) > 40000 else 6
    rows = [np.random.default_rng(0).integers(limits.min, limits.max + 1, (count, *port.shape[1:]), port.dtype)]
    for path in sorted(set(folder.glob(f"{name}.*.npy")) - {folder / "dtln.golden.npy"}):
        x = np.load(path).reshape(-1, *port.shape[1:])[:8]
        rows.append(x if x.dtype == port.dtype else np.asarray(port.quantize(x)))
    if len(port.shape) == 4 and 3 in port.shape[1::2]:
        photo, size = np.load(folder / "person_detect.person.npy")[0, ..., 0].view(np.uint8), port.shape[2]
        grey = photo[np.ix_(*[np.arange(size) * 96 // size] * 2)].astype(int) + limits.min
        rows.append(np.stack([grey] * 3, 2 if port.shape[3] == 3 else 0)[None].astype(port.dtype))
    return np.concatenate(rows)
