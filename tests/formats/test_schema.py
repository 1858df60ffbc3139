"""The `.tflite` schema, checked against LiteRT's own module for it."""

import json

import flatbuffers
import numpy as np
import pytest
from files import classifier

import jqsim as jq
from jqsim.formats.tflite import schema
from jqsim.formats.tflite.flatbuffer import Table, pack, unpack

litert = pytest.importorskip("ai_edge_litert.schema_py_generated", reason="LiteRT has no wheel for this platform")


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def plain(value):
    """One of LiteRT's objects as dicts and lists."""
    if isinstance(value, list):
        return [plain(part) for part in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    return {key: plain(part) for key, part in vars(value).items()} if hasattr(value, "Pack") else value


def filled(name):
    """One of LiteRT's objects, with no field at its default. A union holds its last member."""
    found = getattr(litert, f"{name}T")()
    for key, field in schema.fields(name).items():
        attribute, element = key[0].lower() + key[1:], field.type.strip("[]")
        if schema.is_union(element):
            member, tag = max(members(element).items(), key=lambda pair: pair[1])
            setattr(found, f"{attribute}Type", tag)
            value = filled(member)
        elif schema.is_table(element):
            value = filled(element) if element == field.type else [filled(element)]
        elif element == "string":
            value = key.encode()
        elif element == field.type:
            value = not field.default if element == "bool" else 3 + field.slot
        else:
            value = np.array([1, 0, 5], element)
        assert hasattr(found, attribute)
        setattr(found, attribute, value)
    return found


def members(union):
    return {name: tag for name, tag in vars(getattr(litert, union)).items() if schema.is_table(name)}


def test_the_committed_table_is_that_of_the_pinned_litert():
    import tflite_schema

    assert json.loads(tflite_schema.TABLE.read_text()) == json.loads(tflite_schema.text())


def test_every_field_of_every_table_survives_unpacking_and_packing():
    model = filled("Model")
    for union, field in (("BuiltinOptions", "builtinOptions"), ("BuiltinOptions2", "builtinOptions2")):
        for name, tag in members(union).items():
            model.subgraphs[0].operators.append(litert.OperatorT(**{f"{field}Type": tag, field: filled(name)}))
    for name, tag in members("QuantizationDetails").items():
        quantization = litert.QuantizationParametersT(detailsType=tag, details=filled(name))
        model.subgraphs[0].tensors.append(litert.TensorT(quantization=quantization))
    assert len(model.subgraphs[0].operators) > 140
    assert plain(litert.ModelT.InitFromPackedBuf(pack(unpack(packed(model))))) == plain(model)


def test_recent_fields_survive_load_and_save(tmp_path):
    model = litert.ModelT.InitFromPackedBuf(classifier().bytes())
    main, spare = model.subgraphs[0], filled("SubGraph")
    main.debugMetadataIndex, main.operators[1].debugMetadataIndex = 0, 1
    main.operators[0].builtinOptions.quantSpec = np.uint8([1, 2, 3])
    blocks = litert.QuantizationParametersT(
        detailsType=litert.QuantizationDetails.BlockwiseQuantization, details=filled("BlockwiseQuantization")
    )
    main.tensors.append(litert.TensorT(type=litert.TensorType.INT2, quantization=blocks, externalBuffer=3))
    spare.tensors[0].buffer = spare.operators[0].largeCustomOptionsOffset = 0
    model.subgraphs.append(spare)
    model.externalBuffers, model.externalBufferGroups = [filled("ExternalBuffer")], [filled("ExternalBufferGroup")]
    (tmp_path / "new.tflite").write_bytes(packed(model))

    jq.save(jq.load(tmp_path / "new.tflite"), tmp_path / "saved.tflite")

    saved = litert.ModelT.InitFromPackedBuf((tmp_path / "saved.tflite").read_bytes())
    assert [entry.name for entry in saved.metadata] == [b"jqsim"]
    saved.metadata, saved.buffers = None, saved.buffers[:-1]
    assert plain(saved) == plain(model)


def test_weights_in_another_file_are_refused(tmp_path):
    file = classifier()
    file.main["Tensors"][1].update(Buffer=0, ExternalBuffer=1)
    with pytest.raises(jq.Error, match="kept in another file"):
        jq.load(file.save(tmp_path / "m.tflite"))


def test_saving_warns_of_fields_that_are_newer_than_the_schema(tmp_path, monkeypatch):
    file, fields, slot_count = classifier(), schema.fields, schema.slot_count
    file.main["Tensors"][0]["Future"] = 7
    future = {"Future": schema.SchemaField(slot_count("Tensor"), "int32", 0)}
    with monkeypatch.context() as patch:
        patch.setattr(schema, "fields", lambda name: fields(name) | future)
        patch.setattr(schema, "slot_count", lambda name: slot_count(name) + 1)
        file.save(tmp_path / "m.tflite")
    with pytest.warns(UserWarning, match="newer than jqsim's schema, in Tensor"):
        jq.save(jq.load(tmp_path / "m.tflite"), tmp_path / "saved.tflite")


def test_a_small_file_cannot_ask_for_endless_work():
    builder = flatbuffers.Builder()

    def repeated(offset):
        builder.StartVector(4, 1000, 4)
        for _ in range(1000):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    tensors = repeated(litert.TensorT().Pack(builder))
    litert.SubGraphStart(builder)
    litert.SubGraphAddTensors(builder, tensors)
    subgraphs = repeated(litert.SubGraphEnd(builder))
    litert.ModelStart(builder)
    litert.ModelAddSubgraphs(builder, subgraphs)
    builder.Finish(litert.ModelEnd(builder), b"TFL3")
    with pytest.raises(jq.Error, match="damaged"):
        unpack(bytes(builder.Output()))
    assert len(unpack(pack(Table("Model", Subgraphs=[Table("SubGraph")] * 1000)))["Subgraphs"]) == 1000
