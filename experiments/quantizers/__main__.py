"""Quantize the corpus's float files with jqsim and with Google's ai-edge-quantizer, and compare each with float.

    python experiments/quantizers CORPUS OTHER_PYTHON

OTHER_PYTHON is the interpreter of an environment that has ai-edge-quantizer. Both tools get the same calibration rows
and their own defaults. LiteRT's reference kernels run all the files, on rows that calibration has not seen.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from sklearn.datasets import load_sample_images

import jqsim as jq
from jqsim.formats.tflite import signatures, tables
from jqsim.formats.tflite.flatbuffer import pack, unpack

ROWS = 512  # Half of them calibrate, and half are held out.


def plain_float(data: bytes) -> bytes:
    """The file with float32 weights and a signature, which ai-edge-quantizer needs."""
    root = unpack(data)
    main = root["Subgraphs"][0]
    file = tables.FileTensors(root, data, main["Tensors"])
    for index, (tensor, stored) in enumerate(zip(file.tensors, main["Tensors"], strict=True)):
        if tensor.scaled:
            axis, scales = stored["Quantization"]["QuantizedDimension"], stored["Quantization"]["Scale"]
            values = (file.values(index).swapaxes(axis, -1) * scales).swapaxes(axis, -1)
            buffer = tables.add_buffer(root, tables.encode_values(values, "float32"))
            stored.update(Type=0, Quantization=None, Buffer=buffer)
    root["SignatureDefs"] = [signatures.to_table(signatures.Signature("main", 0, {"x": 0}, {"y": 0}), main)]
    return pack(root)


def run(path: Path, rows: np.ndarray) -> np.ndarray:
    """The file's outputs in real units, whether its ports are floats or codes."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    (x,), (y,) = interpreter.get_input_details(), interpreter.get_output_details()
    if scale := x["quantization"][0]:
        codes = np.iinfo(x["dtype"])
        rows = (np.rint(rows / scale) + x["quantization"][1]).clip(codes.min, codes.max)
    outputs = []
    for row in rows.astype(x["dtype"]):
        interpreter.set_tensor(x["index"], row[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(y["index"]).astype(np.float64))
    return (np.concatenate(outputs) - y["quantization"][1]) * (y["quantization"][0] or 1)


def cases(corpus: Path) -> Iterator[tuple[Path, str, np.ndarray]]:
    """Each float file with Gaussian noise, and two trained ones with real data too. The held-out rows come last."""
    random = np.random.default_rng(0)
    for path in [*sorted(corpus.glob("floats/*.tflite")), *sorted(corpus.glob("keras/*dynamic_range.tflite"))]:
        yield path, "noise", random.normal(size=(ROWS, *jq.load_float(path).inputs[0].shape[1:]))
    frames = np.load(corpus / "models/inputs/tiny_ad.normal.npy").reshape(-1, 128)
    windows = np.stack([frames[start : start + 5].ravel() for start in range(len(frames) - 4)])
    yield corpus / "floats/tiny_ad.tflite", "a recording", windows
    photos = np.stack(load_sample_images().images)[:, ::4, ::4]
    corners = random.integers(0, (2, photos.shape[1] - 32, photos.shape[2] - 32), (ROWS, 3))
    crops = np.stack([photos[photo, top : top + 32, left : left + 32] for photo, top, left in corners])
    yield corpus / "floats/tiny_resnet8.tflite", "crops of two photographs", crops


def main(corpus: str, other_python: str) -> None:
    warnings.simplefilter("ignore", jq.QuantizationWarning)
    print("| file | rows | jqsim | Google's, row by row | Google's, in one batch |\n|---|---|--:|--:|--:|")
    table = []
    with tempfile.TemporaryDirectory() as folder:
        source, rows, ours, theirs = (Path(folder, x) for x in ("a.tflite", "a.npy", "b.tflite", "c.tflite"))
        for path, kind, data in cases(Path(corpus)):
            calibration, held_out = np.array_split(data.astype(np.float32), 2)
            source.write_bytes(plain_float(path.read_bytes()))
            np.save(rows, calibration)
            jq.save(jq.prepare(jq.load_float(path), calibration, "litert-ref").freeze(), ours)
            script = Path(__file__).with_name("with_google.py")
            expected, results = run(source, held_out), [run(ours, held_out)]
            for size in (1, len(calibration)):  # It averages the batches' ranges, so their size matters.
                subprocess.run([other_python, script, source, rows, theirs, str(size)], check=True, capture_output=True)
                results.append(run(theirs, held_out))
            errors = [np.square(y - expected).sum() for y in results]
            table.append(10 * np.log10(np.square(expected).sum() / errors))
            print(f"| `{path.stem}` | {kind} | {' | '.join(f'{x:.1f}' for x in table[-1])} |", flush=True)
    print("| mean | | {:.1f} | {:.1f} | {:.1f} |".format(*np.mean(table, 0)))


if __name__ == "__main__":
    main(*sys.argv[1:])
